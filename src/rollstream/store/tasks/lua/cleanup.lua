-- Assigns the clean-up of attempts to `args.owner`, and returns their ids. Each is a compare-and-set: an attempt is
-- assigned only if it still has the owner that is given beside it ('' for none).
local taken = {}
for _, attempt in ipairs(args.attempts) do
  local current = call('HGET', K.cleanups, attempt[1]) or ''
  if current == attempt[2] or current == args.owner then
    call('HSET', K.cleanups, attempt[1], args.owner)
    taken[#taken + 1] = attempt[1]
  end
end
return taken
