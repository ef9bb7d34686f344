--include tasks/pacing
--include tasks/pools
-- Returns a consistent snapshot of the ledger and of what pacing holds back. Writes nothing.
local limit, reason = admission_limit()
local waiting = false
for _, lane in ipairs({'tasks', 'retries'}) do
  for _, head in ipairs(limit and next_in(lane) or {}) do waiting = waiting or next_step(head.task.number) > limit end
end
local held = waiting and reason
if not held and next_in('evals')[1] then held = evals_held() end
return {call('HGETALL', K.meta), encode({
  now = now, limit = limit, held = held or nil, live = call('HLEN', K.live),
  unsealed = call('ZCARD', K.unsealed), leading = call('EXISTS', K.leader) == 1, breaker = breaker_report(),
  awaits_weights = get('awaited_version') > 0,
})}
