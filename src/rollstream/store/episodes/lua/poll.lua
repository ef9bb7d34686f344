--include episodes/sessions
-- The runner's look at its seat. A sample that has none yet is offered; one whose runner was lost goes on as it was.
local slice = held(args)
if not slice then return {'fenced'} end
local seat, failures = load(K.outside, args.name), slice.failures or 0
-- It failed, and its runner could not say so. A reward stays, since its agent has been told that it was taken.
if seat and seat.failures ~= failures and not seat.rewarded then
  vacate(seat, 'expired')
  seat = nil
end
if not seat then
  seat = {
    name = args.name, seq = args.seq, index = args.index, sample = args.sample, queue = args.queue,
    state = 'offered', failures = failures, calls = 0,
  }
  save(seat)
  call('ZADD', K.outside_offers, 0, offer_of(seat))
  announce('offers:' .. seat.queue)
end
local requests = {}
for number = args.seen + 1, seat.calls do
  local request = call('HGET', K.outside_calls, part(seat, 'request', number))
  if request then requests[#requests + 1] = {number, request} end
end
return {seat.state, seat.calls, requests, seat.verdict or ''}
