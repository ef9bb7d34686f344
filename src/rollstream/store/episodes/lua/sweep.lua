--include episodes/sessions
-- Scans a page of sessions and removes those whose sample has been committed or whose task has ended.
-- It also forgets sample ids that ended long ago. Returns the scan's next cursor.
local cursor, found = unpack(call('HSCAN', K.outside, args.cursor, 'COUNT', 256))
for i = 2, #found, 2 do
  local session = decode(found[i])
  if not pending_slice(session) then remove_session(session, 'cancelled') end
end
local old = call('ZRANGE', K.outside_ended, '-inf', now - args.remember, 'BYSCORE', 'LIMIT', 0, 4096)
if #old > 0 then
  call('HDEL', K.outside_ids, unpack(old))
  call('ZREM', K.outside_ended, unpack(old))
end
return cursor
