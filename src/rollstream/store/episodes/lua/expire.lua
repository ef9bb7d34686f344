--include episodes/sessions
-- Expires a session for its runner, because its time has run out or its agent failed.
-- A session whose reward came just in time is kept. Returns 1 if the sample has no session any more.
local session = load(K.outside, args.name)
if not leased_slice(args) or (session and session.rewarded) then return 0 end
if session then remove_session(session, 'expired') end
return 1
