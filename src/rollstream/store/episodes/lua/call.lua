--include episodes/sessions
-- Adds a call, whose request is the payload, unless its `key` is known or it is a `repeat` of the latest with its
-- `digest`. Returns the call's number and its answer, if it has one yet.
local seat, ending = find(args.id)
if not seat then return {ending} end
local number = args.number or call('HGET', K.outside_calls, keyed(seat, args.key))
number = number or args['repeat'] and call('HGET', K.outside_calls, keyed(seat, args.digest))
local answer = number and call('HGET', K.outside_calls, part(seat, 'answer', number))
if seat.state ~= 'open' and not answer then return {'finished'} end
if not number then
  seat.calls = seat.calls + 1
  number = seat.calls
  save(seat)
  call(
    'HSET', K.outside_calls, part(seat, 'request', number), ARGV[2], part(seat, 'key', number),
    encode({args.key, args.digest}), keyed(seat, args.key), text(number), keyed(seat, args.digest), text(number)
  )
  add('outside:calls', 1)
  announce(seat.name)
end
return {'ok', tonumber(number), answer or ''}
