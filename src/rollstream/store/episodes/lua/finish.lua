--include episodes/sessions
-- Takes the agent's verdict, which is the payload: the first that fits, and no other.
local seat, ending, digest = find(args.id)
if seat then digest = seat.digest end
if digest then return {digest == args.digest and 'repeat' or 'conflict'} end
if not seat then return {ending} end
local turns = seat.turns or 0
if args.rewarded and (turns == 0 or turns ~= (args.turns or turns)) then return {'turns', turns} end
seat.state, seat.verdict, seat.digest, seat.rewarded = 'finished', ARGV[2], args.digest, args.rewarded
save(seat)
add(args.rewarded and 'outside:rewarded' or 'outside:failed', 1)
announce(seat.name)
announce(seat.id)
return {'ok'}
