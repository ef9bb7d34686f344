--include episodes/sessions
-- Adds an agent's call, whose request is the payload, and returns the call's number and any answer that it has yet.
-- An existing call is returned instead if `args.number` names it, if it has the same `args.key`, or, for a `repeat`, if
-- it is the latest with the same `args.digest`. With `args.seen`, the call's deltas after that many are returned too.
local session, ending = find_session(args.id)
if not session then return {ending} end
local number = args.number or call('HGET', K.outside_calls, key_field(session, args.key))
number = number or args['repeat'] and call('HGET', K.outside_calls, key_field(session, args.digest))
local answer = number and call('HGET', K.outside_calls, call_field(session, 'answer', number))
if session.state ~= 'open' and not answer then return {'finished'} end
if not number then
  session.calls = session.calls + 1
  number = session.calls
  save_session(session)
  call(
    'HSET', K.outside_calls,
    call_field(session, 'request', number), ARGV[2],
    call_field(session, 'key', number), encode({args.key, args.digest}),
    key_field(session, args.key), text(number),
    key_field(session, args.digest), text(number)
  )
  add('outside:calls', 1)
  notify(session.name)
end
local deltas = {}
for index = (args.seen or 0) + 1, args.seen and delta_count(session, number) or 0 do
  deltas[#deltas + 1] = call('HGET', K.outside_calls, delta_field(session, number, index))
end
return {'ok', tonumber(number), answer or '', deltas}
