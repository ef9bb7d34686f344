--include episodes/sessions
-- Returns a session's state to its runner, with the unanswered requests that follow call `args.seen`.
-- A sample that has no session yet is offered to agents. A session whose runner was lost goes on as it was.
local slice = leased_slice(args)
if not slice then return {'fenced'} end
local session, failures = load(K.outside, args.name), slice.failures or 0
-- The session belongs to an attempt that failed without expiring it, so it starts over. A rewarded session is kept,
-- since its agent has been told that the reward was accepted.
if session and session.failures ~= failures and not session.rewarded then
  remove_session(session, 'expired')
  session = nil
end
if not session then
  session = {
    name = args.name, seq = args.seq, index = args.index, sample = args.sample, queue = args.queue,
    state = 'offered', failures = failures, calls = 0,
  }
  save_session(session)
  call('ZADD', K.outside_offers, 0, offer_member(session))
  notify('offers:' .. session.queue)
end
local requests = {}
for number = args.seen + 1, session.calls do
  local request = call('HGET', K.outside_calls, call_field(session, 'request', number))
  if request then requests[#requests + 1] = {number, request} end
end
return {session.state, session.calls, requests, session.verdict or ''}
