-- Gives attempts' clean-ups to `owner`, each only if it is still with the owner named beside it ('' is nobody).
local taken = {}
for _, attempt in ipairs(args.attempts) do
  local current = call('HGET', K.cleanups, attempt[1]) or ''
  if current == attempt[2] or current == args.owner then
    call('HSET', K.cleanups, attempt[1], args.owner)
    taken[#taken + 1] = attempt[1]
  end
end
return taken
