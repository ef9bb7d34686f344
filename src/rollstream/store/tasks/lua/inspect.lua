--include tasks/pacing
--include tasks/tasks
-- Returns a consistent snapshot of the ledger and of what pacing holds back. Writes nothing.
local limit, reason = admission_limit()
local waiting = false
for _, lane in ipairs({'tasks', 'retries'}) do
  local entry = call('XRANGE', lanes[lane], entry_id(get('admitted:' .. lane) + 1), '+', 'COUNT', 1)[1]
  waiting = waiting or (entry and limit and next_step(decode(fields_of(entry).head).number) > limit)
end
local held = waiting and reason
if not held and call('XRANGE', K.evals, entry_id(get('admitted:evals') + 1), '+', 'COUNT', 1)[1] then
  held = evals_held()
end
return {call('HGETALL', K.meta), encode({
  now = now, limit = limit, held = held or nil, live = call('HLEN', K.live),
  unsealed = call('ZCARD', K.unsealed), leading = call('EXISTS', K.leader) == 1, breaker = breaker_report(),
})}
