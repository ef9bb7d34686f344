--include log/steps
-- The circuit breaker, which keeps a run that is broken from the start from using up its tasks.
-- - It trips when `pause_after_dead` training tasks in a row have died of one cause and none has ever succeeded.
--   Pacing then admits no training task.
-- - Tasks in flight go on, and the first to succeed ends the pause for good. A task that fails at once overtakes those
--   that generate, so a healthy run with some bad rows may trip it for a moment.
-- - Whatever may have mended the cause resets it: a retry of dead tasks, a start of the stack, or a user's batch for
--   a run that had no work left. A change of leader does not, nor does a batch from the feeder.

local function any_succeeded()
  return get('outcome:delivered') > 0 or get('outcome:filtered') > 0 or get('outcome:stale') > 0
end

-- Returns the record of the deaths that have tripped the breaker, or nil.
local function tripped()
  local deaths = pacing.pause_after_dead and not any_succeeded() and load(K.meta, 'deaths')
  return deaths and deaths.count >= pacing.pause_after_dead and deaths or nil
end

-- Returns a `Breaker` record if the breaker is holding queued tasks back, and nil otherwise.
local function breaker_report()
  local deaths = tripped()
  local in_flight = deaths and call('ZCARD', K.inflight)
  if deaths and get('pending:train') > in_flight then
    return {deaths = deaths.count, reason = deaths.reason, in_flight = in_flight}
  end
  return nil
end

-- Counts a training task's death. Messages often quote their task, so two deaths have one cause if their reasons are
-- the same but for numbers and quotations, or if the same line raised the same type of exception.
local function count_death(verdict)
  if any_succeeded() then return end
  local reason = verdict.reason or ''
  local pattern = reason:gsub([[%f[%w'"]'.-']], ''):gsub('".-"', ''):gsub('%d+', '')
  local line, exception = string.match(verdict.traceback or '', '.*\n  File ([^\n]*).-\n([%a_][%w_.]*)')
  local origin, deaths = line and line .. exception, load(K.meta, 'deaths')
  if deaths and (deaths.pattern == pattern or (origin and deaths.origin == origin)) then
    deaths.count = deaths.count + 1
  elseif not tripped() then
    deaths = {count = 1, reason = reason, pattern = pattern, origin = origin}
  end
  call('HSET', K.meta, 'deaths', encode(deaths))
end

local function reset_breaker() call('HDEL', K.meta, 'deaths') end
