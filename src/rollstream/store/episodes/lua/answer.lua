--include episodes/sessions
-- Answers a call, whose answer is the payload. A call is answered once, and not after the sample has finished.
local session = leased_slice(args) and load(K.outside, args.name)
if not session or session.state ~= 'open' then return end
if call('HDEL', K.outside_calls, call_field(session, 'request', args.number)) == 1 then
  call('HSET', K.outside_calls, call_field(session, 'answer', args.number), ARGV[2])
  remove_deltas(session, args.number)
  session.turns = (session.turns or 0) + (args.sampled and 1 or 0)
  save_session(session)
  notify(session.id)
end
