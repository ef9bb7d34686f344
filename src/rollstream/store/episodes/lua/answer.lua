--include episodes/sessions
-- Answers a call and records its turn in one step, so that an agent sees no reply that is not on record.
-- The payloads are the answer and the turn. A call is answered once, and not after the sample has finished.
local seat = held(args) and load(K.outside, args.name)
if not seat or seat.state ~= 'open' then return end
if call('HDEL', K.outside_calls, part(seat, 'request', args.number)) == 1 then
  call('HSET', K.outside_calls, part(seat, 'answer', args.number), ARGV[2], part(seat, 'turn', args.number), ARGV[3])
  seat.turns = (seat.turns or 0) + (args.sampled and 1 or 0)
  save(seat)
  announce(seat.id)
end
