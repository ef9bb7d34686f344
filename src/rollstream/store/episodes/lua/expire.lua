--include episodes/sessions
-- Expires a session for its runner, because its time has run out or its agent failed.
-- A session whose reward came just in time is kept.
local session = leased_slice(args) and load(K.outside, args.name)
if session and not session.rewarded then remove_session(session, 'expired') end
