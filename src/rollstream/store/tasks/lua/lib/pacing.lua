--include log/steps
--include tasks/breaker
--include tasks/memory
-- Pacing, which decides how far generation may run ahead of the trainer. A training task is admitted only if the step
-- that it would join is at or below a limit, which is the lowest of these:
-- - staleness: the step of the oldest weights being served, plus `max_lag`.
-- - backpressure, pipeline, journals: while the run has `max_bytes` in Redis or Redis is out of memory, the step that
--   the trainer awaits. That one is let through, or the trainer would wait for ever and never free any memory.
-- - archive: 0, while the disk is full or the groups not yet archived alone come to `max_bytes`.
-- - dead: 0, while the circuit breaker is tripped.
-- - rewind: 0, while the trainer takes the run back to an earlier step.
-- - weights: 0, from a rewind or a fork until the engines have weights that the trainer has not abandoned.
-- A task that ends undelivered stops counting towards its step, so another is admitted in its place.

-- Returns what holds most of the memory: the journals, the pipeline, or else the groups in `counter`, as `reason`.
local function backlog(counter, reason)
  if get('episode_bytes') > math.max(get('work_bytes'), get(counter)) then return 'journals' end
  return get('work_bytes') > get(counter) and 'pipeline' or reason
end

-- Returns the last step whose groups may be admitted now (nil for any), and the name of the limit that applies.
local function admission_limit()
  if now < get('rewinding_until') then return 0, 'rewind' end
  if get('awaited_version') > 0 then return 0, 'weights' end
  if tripped() then return 0, 'dead' end
  local limit, reason
  if max_lag then limit, reason = get('weights_step') + max_lag, 'staleness' end
  if call('HEXISTS', K.meta, 'full:disk') == 1 then return 0, 'archive' end
  if is_full('bytes') then
    if not pacing.trainer then return 0, backlog('unarchived_bytes', 'archive') end
    if reaches(get('unarchived_bytes'), pacing.max_bytes) then return 0, 'archive' end
    local awaited = math.max(get('acked') + 1, get('awaited'))
    if not limit or awaited < limit then limit, reason = awaited, backlog('bytes', 'backpressure') end
  end
  return limit, reason
end

-- Returns why no eval may be admitted now, or false. Evals never wait for the trainer, which may be waiting for them.
local function evals_held()
  if now < get('rewinding_until') then return 'rewind' end
  return is_full('unarchived_bytes') and backlog('unarchived_bytes', 'archive')
end

-- Returns the step that the next training task would be admitted for, given its batch's number.
local function next_step(batch_number)
  if not per_step then return batch_number end
  local placed = call('ZCARD', K.unsealed) + call('ZCARD', K.inflight)
  return get('sealed') + math.floor(placed / per_step) + 1
end
