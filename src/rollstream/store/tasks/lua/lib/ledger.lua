--include log/steps
--include tasks/breaker
--include tasks/tasks
-- The ledger, which accounts for every task.
-- - submitted = pending + the sum of the outcomes, after every script. `settle` is the only way to an outcome, and it
--   moves the task from pending to that outcome in one step.
-- - A task is settled once, since `settle` also removes it from the work in progress. Only a retry undoes an outcome.
-- - Every outcome is a journal record, so replaying the journal gives the same counts.
-- - Batch records are cached while a script runs. A script that changes any must end with `flush_ledger`.

-- The batch records that this script has loaded, by id.
local touched = {}

local function batch_of(id)
  touched[id] = touched[id] or load(K.batches, id)
  return touched[id]
end

-- Enters a batch in the ledger, given the journal's record of its submission. Returns the batch's record.
-- `withdrawn` is the record of a batch of the same id that a rewind has withdrawn. Its outcomes carry over.
local function new_batch(id, submission, withdrawn)
  local kind, size = submission.kind, submission.size
  local batch = {
    kind = kind, size = size, pending = size,
    digest = submission.digest, first_seq = submission.first_seq, closing = submission.closing,
    outcomes = {delivered = 0, evaluated = 0, filtered = 0, stale = 0, cancelled = 0, dead = 0},
  }
  if withdrawn then
    batch.size, batch.earlier = size + withdrawn.size, withdrawn.size
    batch.outcomes, batch.kept = withdrawn.outcomes, withdrawn.kept
  end
  if kind == 'train' then
    batch.number = add('train_batches', 1)
    if not per_step then call('RPUSH', K.batch_order, id) end
  end
  add('submitted', size)
  add('pending:' .. kind, size)
  return batch
end

-- Takes tasks that Redis has lost out of the ledger, or with a negative `change` puts them back.
local function count_lost(batch, change)
  add('lost', change)
  add('submitted', -change)
  add('pending:' .. batch.kind, -change)
end

-- Closes a batch, unless it is closed already.
local function close(id, reason)
  local batch = batch_of(id)
  if batch.closed then return end
  batch.closed = reason
  call('ZREM', K.timers, id)
  if batch.kind == 'train' then add('closed_batches', 1) end
  journal('closed', {batch = id, reason = reason})
end

-- Moves `change` of a batch's tasks from pending to `outcome`, or back if it is negative. Returns the batch's record.
local function count(id, outcome, change)
  local batch = batch_of(id)
  batch.outcomes[outcome] = batch.outcomes[outcome] + change
  batch.pending = batch.pending - change
  add('outcome:' .. outcome, change)
  add('pending:' .. batch.kind, -change)
  return batch
end

-- Adds a group's summary to its batch's metrics and to the run's totals.
local function tally(batch, seq, outcome, summary)
  for name, value in pairs(summary.metrics or {}) do
    batch.metrics = batch.metrics or {}
    local m = batch.metrics[name] or {count = 0, sum = 0, min = value, max = value, last = value, last_seq = seq}
    m.count, m.sum, m.min, m.max = m.count + 1, m.sum + value, math.min(m.min, value), math.max(m.max, value)
    if seq > m.last_seq then m.last, m.last_seq = value, seq end
    batch.metrics[name] = m
  end
  for _, name in ipairs({'tokens_resumed', 'tokens_redone', 'episodes_diverged', 'episodes_restarted'}) do
    local count = (summary.metrics or {})[name .. ':sum']
    if count then add('recovery:' .. name, math.floor(count)) end
  end
  add('samples:' .. outcome, summary.samples or 0)
  add('tokens:' .. outcome, summary.tokens or 0)
  if summary.rewards and batch.kind == 'train' then
    local sum = 0
    for _, reward in ipairs(summary.rewards) do sum = sum + reward end
    add('reward_sum', sum)
    add('reward_count', #summary.rewards)
  end
end

-- Keeps the samples of a group that died after generation, so that its retry generates nothing. Nothing but a retry
-- frees them, so dead groups get only half of `max_bytes`. The task's record gives up its bytes and blobs.
local function keep_samples(seq, task)
  local bytes = task.bytes or 0
  if get('dead_bytes') + bytes > pacing.max_bytes / 2 then return end
  local result = fields_of(call('XRANGE', K.results, task.result, task.result)[1])
  local name = text(seq)
  call('HSET', K.dead_samples, name, encode({bytes = task.bytes, blobs = task.blobs}))
  call('HSET', K.dead_samples, name .. ':sizes', result.sizes, name .. ':parts', result.parts)
  add('work_bytes', -bytes)
  add('dead_bytes', bytes)
  task.bytes, task.blobs = nil, nil
end

-- Gives a task its outcome, and closes its batch or starts the batch's grace period if that is now due.
-- `verdict` has the outcome, and may have a reason, a traceback, a summary and a layout.
-- `payload` is the group, if it is kept.
local function settle(seq, task, verdict, payload)
  local batch = count(task.batch, verdict.outcome, 1)
  local record = {
    seq = seq, batch = task.batch, task_id = task.id, kind = task.kind, size = payload and size_of(payload),
    outcome = verdict.outcome, reason = verdict.reason, traceback = verdict.traceback, summary = verdict.summary,
  }
  if verdict.outcome == 'delivered' then
    local _, score = target_step(task, batch)
    record.offset = add('offset', 1)
    call('XADD', K.experiences, entry_id(record.offset), 'group', payload)
    local layout = verdict.layout and encode(verdict.layout) or ''
    call('ZADD', K.unsealed, score, text(record.offset) .. ':' .. text(record.size) .. ':' .. layout)
  end
  local dead_task = verdict.outcome == 'dead' and submitted_task(task.lane, seq).task
  local position = dead_task and journal('outcome', record, 'task', dead_task) or journal('outcome', record)
  batch.last_position = position
  count_for_step(record)
  if payload then
    add('bytes', record.size)
    add('unarchived_bytes', record.size)
    if own_blob(payload) then
      call('ZADD', record.offset and K.experience_blobs or K.aside_blobs, record.offset or position, payload)
    end
    if not record.offset then call('XADD', K.asides, entry_id(position), 'group', payload) end
  end
  if dead_task then
    if task.kind == 'train' then count_death(verdict) end
    call('HSET', K.dead, text(seq), encode(record))
    call('HSET', K.dead_tasks, text(seq), dead_task)
    call('HSET', K.dead_tasks, text(seq) .. ':n', task.n)
    if task.workflow then call('HSET', K.dead_tasks, text(seq) .. ':workflow', task.workflow) end
    if task.result then keep_samples(seq, task) end
  end
  if verdict.summary then tally(batch, seq, verdict.outcome, verdict.summary) end
  remove_task(seq, task)

  local closing = batch.closing or {}
  local good = batch.outcomes.delivered + batch.outcomes.evaluated
  if batch.pending == 0 then
    close(task.batch, 'complete')
  elseif not batch.closed and closing.at_least and good >= closing.at_least then
    call('ZADD', K.timers, 'LT', now + (closing.grace or 0), task.batch)
    batch.enough = true
  end
end

-- Cuts short a task whose batch wants partial groups, once none of its leases is running. The samples that have
-- finished go to the pipeline. If there are none, the task is cancelled.
local function settle_partial(seq, task, last)
  if last or task.parts then
    assemble(seq, task, last)
    call('HSET', K.live, text(seq), encode(task))
  else
    settle(seq, task, {outcome = 'cancelled', reason = batch_of(task.batch).closed})
  end
end

-- Writes the cached batch records back, and seals any step that is now complete.
local function flush_ledger()
  if not next(touched) then return end
  for id, batch in pairs(touched) do call('HSET', K.batches, id, encode(batch)) end
  seal_ready()
end
