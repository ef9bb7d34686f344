--include tasks/ledger
-- Counts a `Lost` record. If its task is to run again, that goes from delivered back to pending.
local function count_loss(record)
  if record.offset then call('HSET', K.lost_groups, text(record.offset), encode(record)) end
  call('HDEL', K.step_counts, text(record.offset or 0))
  if not record.again then return end
  count(record.batch, 'delivered', -1)
  local summary = record.summary or {}
  add('samples:delivered', -(summary.samples or 0))
  add('tokens:delivered', -(summary.tokens or 0))
  for _, reward in ipairs(summary.rewards or {}) do
    add('reward_sum', -reward)
    add('reward_count', -1)
  end
end

-- Takes these pending tasks of a batch out of the ledger, until the batch is submitted again.
local function mark_missing(id, task_ids)
  local batch, missing = batch_of(id), load(K.missing, id) or {}
  for _, task_id in ipairs(task_ids) do missing[#missing + 1] = task_id end
  call('HSET', K.missing, id, encode(missing))
  batch.lost = (batch.lost or 0) + #task_ids
  count_lost(batch, #task_ids)
end
