-- Takes or renews the scheduler's lock. A new holder gets a new epoch, which fences the one before.
-- A holder whose lock has lapsed, as over a Redis outage, keeps its epoch if no one else has come.
local holder = call('HGET', K.meta, 'leader')
if args.resign then
  if holder == args.name then call('DEL', K.leader) end
  return 0
end
if holder ~= args.name then
  if call('EXISTS', K.leader) == 1 then return 0 end
  call('HSET', K.meta, 'leader', args.name)
  -- From the clock, since actors refuse a lower epoch than they have seen, and a counter can roll back.
  set('epoch', math.max(get('epoch') + 1, math.floor(now * 1000)))
end
call('SET', K.leader, args.name, 'PX', args.ttl_ms)
if args.events_read then call('XTRIM', K.events, 'MINID', args.events_read) end
return get('epoch')
