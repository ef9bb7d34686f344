--include episodes/sessions
-- Answers a call and records its turn in one step, so that an agent sees no reply that is not on record.
-- The payloads are the answer and the turn. A call is answered once, and not after the sample has finished.
local session = leased_slice(args) and load(K.outside, args.name)
if not session or session.state ~= 'open' then return end
if call('HDEL', K.outside_calls, call_field(session, 'request', args.number)) == 1 then
  call(
    'HSET', K.outside_calls,
    call_field(session, 'answer', args.number), ARGV[2],
    call_field(session, 'turn', args.number), ARGV[3]
  )
  session.turns = (session.turns or 0) + (args.sampled and 1 or 0)
  save_session(session)
  notify(session.id)
end
