--include episodes/sessions
-- Adds a piece of a streamed reply, which is the payload, unless its call has been answered.
local session = leased_slice(args) and load(K.outside, args.name)
if not session or session.state ~= 'open' then return end
if call('HEXISTS', K.outside_calls, call_field(session, 'request', args.number)) == 1 then
  local index = call('HINCRBY', K.outside_calls, call_field(session, 'deltas', args.number), 1)
  call('HSET', K.outside_calls, delta_field(session, args.number, index), ARGV[2])
  notify(session.id)
end
