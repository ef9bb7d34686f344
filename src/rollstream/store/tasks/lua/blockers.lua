--include log/steps
--include tasks/tasks
-- Returns the first few tasks that the run, its next step and `args.batch` are waiting for. Writes nothing.
-- A lane keeps a task until its outcome, so its first entries are the oldest and no read grows with the work in flight.
local SEARCHED = 64

-- Appends the records of the tasks in a lane from `first` to `last`; a task not yet admitted has only its head.
local function collect(found, lane, first, last, count, batch_id)
  for _, entry in ipairs(call('XRANGE', lanes[lane], entry_id(first), entry_id(last), 'COUNT', count)) do
    local record = call('HGET', K.live, string.match(entry[1], '%d+')) or fields_of(entry).head
    if not batch_id or decode(record).batch == batch_id then found[#found + 1] = record end
  end
end

-- Returns the first few pending tasks of a batch, and how many are pending.
local function of_batch(id)
  local found, batch = {}, id and load(K.batches, id)
  if not batch then return found, 0 end
  local eval, last = batch.kind == 'eval', batch.first_seq + batch.size - 1
  collect(found, eval and 'evals' or 'tasks', batch.first_seq, last, args.count)
  if #found < math.min(args.count, batch.pending) then
    collect(found, eval and 'evals' or 'retries', last + 1, get('seq'), SEARCHED, id)
  end
  return found, batch.pending
end

local oldest = {}
for lane in pairs(lanes) do collect(oldest, lane, 0, get('admitted:' .. lane), args.count) end

local step_tasks, missing = {}, 0
if per_step then
  local places = call('ZRANGE', K.inflight, 0, args.count - 1)
  for _, seq in ipairs(places) do
    local task = call('HGET', K.live, seq)
    -- A step that waits for stragglers has its tasks fixed already: any admitted after them is for a later step.
    if not in_order or target_step(decode(task)) == get('sealed') + 1 then step_tasks[#step_tasks + 1] = task end
  end
  missing = per_step - call('ZCARD', K.unsealed)
  if in_order and #places > 0 then
    local scores = {}
    for _, key in ipairs({K.unsealed, K.inflight}) do
      local flat = call('ZRANGE', key, 0, per_step - 1, 'WITHSCORES')
      for i = 2, #flat, 2 do scores[#scores + 1] = tonumber(flat[i]) end
    end
    table.sort(scores)
    missing = per_step - call('ZCOUNT', K.unsealed, '-inf', scores[math.min(per_step, #scores)])
  end
else
  step_tasks, missing = of_batch(call('LINDEX', K.batch_order, 0))
end

local batch_tasks, batch_pending = of_batch(args.batch)
local unread = pacing.trainer and call('XRANGE', K.steps, entry_id(get('acked') + 1), '+', 'COUNT', 1)[1]
return {oldest, step_tasks, batch_tasks, encode({
  step_missing = missing, batch_pending = batch_pending, trainer = pacing.trainer, max_bytes = pacing.max_bytes,
  unread_since = unread and decode(fields_of(unread).record).time or nil,
})}
