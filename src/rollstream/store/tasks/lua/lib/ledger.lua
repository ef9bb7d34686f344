--include log/steps
--include tasks/tasks
-- The ledger. `settle` is the one way to an outcome, so submitted = pending + the outcomes after every script.
-- A script that settles ends with `balance`.
local touched = {}

local function batch_of(id)
  touched[id] = touched[id] or load(K.batches, id)
  return touched[id]
end

-- Enters a batch in the ledger, given the journal's record of its submission, and returns its own record.
local function new_batch(id, submission)
  local kind, size = submission.kind, submission.size
  local batch = {
    kind = kind, size = size, pending = size,
    digest = submission.digest, first_seq = submission.first_seq, closing = submission.closing,
    outcomes = {delivered = 0, evaluated = 0, filtered = 0, stale = 0, cancelled = 0, dead = 0},
  }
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

local function close(id, reason)
  local batch = batch_of(id)
  if batch.closed then return end
  batch.closed = reason
  call('ZREM', K.timers, id)
  if batch.kind == 'train' then add('closed_batches', 1) end
  journal('closed', {batch = id, reason = reason})
end

local function count(id, outcome, change)
  local batch = batch_of(id)
  batch.outcomes[outcome] = batch.outcomes[outcome] + change
  batch.pending = batch.pending - change
  add('outcome:' .. outcome, change)
  add('pending:' .. batch.kind, -change)
  return batch
end

local function tally(batch, seq, outcome, summary)
  for name, value in pairs(summary.metrics or {}) do
    batch.metrics = batch.metrics or {}
    local m = batch.metrics[name] or {count = 0, sum = 0, min = value, max = value, last = value, last_seq = seq}
    m.count, m.sum, m.min, m.max = m.count + 1, m.sum + value, math.min(m.min, value), math.max(m.max, value)
    if seq > m.last_seq then m.last, m.last_seq = value, seq end
    batch.metrics[name] = m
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

-- `verdict` has the outcome, and may have a reason, a traceback and a summary. `payload` is the group, if it is kept.
local function settle(seq, task, verdict, payload)
  local batch = count(task.batch, verdict.outcome, 1)
  local record = {
    seq = seq, batch = task.batch, task_id = task.id, kind = task.kind, size = payload and #payload,
    outcome = verdict.outcome, reason = verdict.reason, traceback = verdict.traceback, summary = verdict.summary,
  }
  if verdict.outcome == 'delivered' then
    local _, score = destination(task, batch)
    record.offset = add('offset', 1)
    call('XADD', K.experiences, entry_id(record.offset), 'group', payload)
    call('ZADD', K.unsealed, score, text(record.offset) .. ':' .. text(#payload))
  end
  local dead_task = verdict.outcome == 'dead' and submitted_task(task.lane, seq).task
  local position = dead_task and journal('outcome', record, 'task', dead_task) or journal('outcome', record)
  batch.last_position = position
  if payload then
    add('bytes', #payload)
    add('unarchived_bytes', #payload)
    if not record.offset then call('XADD', K.asides, entry_id(position), 'group', payload) end
  end
  if dead_task then
    call('HSET', K.dead, text(seq), encode(record))
    call('HSET', K.dead_tasks, text(seq), dead_task)
    call('HSET', K.dead_tasks, text(seq) .. ':n', task.n)
    -- A group that failed after generation is parked, so that its retry generates nothing.
    if task.result then
      local result = fields_of(call('XRANGE', K.results, task.result, task.result)[1])
      call('HSET', K.dead_tasks, text(seq) .. ':sizes', result.sizes, text(seq) .. ':parts', result.parts)
    end
  end
  if verdict.summary then tally(batch, seq, verdict.outcome, verdict.summary) end
  forget(seq, task)

  local closing = batch.closing or {}
  local good = batch.outcomes.delivered + batch.outcomes.evaluated
  if batch.pending == 0 then
    close(task.batch, 'complete')
  elseif not batch.closed and closing.at_least and good >= closing.at_least then
    call('ZADD', K.timers, 'LT', now + (closing.grace or 0), task.batch)
    batch.enough = true
  end
end

-- Ends a task of a batch that wants partial groups, once none of its leases is running.
local function settle_partial(seq, task, last)
  if last or task.parts then
    assemble(seq, task, last)
    call('HSET', K.live, text(seq), encode(task))
  else
    settle(seq, task, {outcome = 'cancelled', reason = batch_of(task.batch).closed})
  end
end

local function balance()
  if not next(touched) then return end
  for id, batch in pairs(touched) do call('HSET', K.batches, id, encode(batch)) end
  seal_ready()
end
