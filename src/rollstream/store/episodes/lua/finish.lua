--include episodes/sessions
-- Stores the agent's verdict, which is the payload. Only the first valid verdict is accepted.
local session, ending, digest = find_session(args.id)
if session then digest = session.digest end
if digest then return {digest == args.digest and 'repeat' or 'conflict'} end
if not session then return {ending} end
local turns = session.turns or 0
if args.rewarded and (turns == 0 or turns ~= (args.turns or turns)) then return {'turns', turns} end
session.state, session.verdict, session.digest, session.rewarded = 'finished', ARGV[2], args.digest, args.rewarded
save_session(session)
add(args.rewarded and 'outside:rewarded' or 'outside:failed', 1)
notify(session.name)
notify(session.id)
return {'ok'}
