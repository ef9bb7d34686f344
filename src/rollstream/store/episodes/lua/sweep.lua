--include episodes/sessions
-- Removes some seats whose samples have been committed or are no longer wanted, and forgets ids that ended long ago.
local cursor, found = unpack(call('HSCAN', K.outside, args.cursor, 'COUNT', 256))
for i = 2, #found, 2 do
  local seat = decode(found[i])
  if not wanted(seat) then vacate(seat, 'cancelled') end
end
local old = call('ZRANGE', K.outside_ended, '-inf', now - args.remember, 'BYSCORE', 'LIMIT', 0, 4096)
if #old > 0 then
  call('HDEL', K.outside_ids, unpack(old))
  call('ZREM', K.outside_ended, unpack(old))
end
return cursor
