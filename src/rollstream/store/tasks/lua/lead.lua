-- Takes, renews or releases the leader lock. Returns the caller's epoch, or 0 if it does not lead.
-- A new holder gets a new epoch, which fences the previous one. A holder whose lock has expired, as in a Redis outage,
-- keeps its epoch if no other scheduler has taken the lock.
local holder = call('HGET', K.meta, 'leader')
if args.resign then
  if holder == args.name then call('DEL', K.leader) end
  return 0
end
if holder ~= args.name then
  if call('EXISTS', K.leader) == 1 then return 0 end
  call('HSET', K.meta, 'leader', args.name)
  -- The epoch comes from the clock, since a counter can roll back, and actors refuse a lower epoch than they have seen.
  set('epoch', math.max(get('epoch') + 1, math.floor(now * 1000)))
end
call('SET', K.leader, args.name, 'PX', args.ttl_ms)
if args.events_read then call('XTRIM', K.events, 'MINID', args.events_read) end
return get('epoch')
