--include release
-- Moves one rank of a named reader. With `claim`, this process takes the rank over and fences the one before,
-- going on from the stored cursor, or from `step` and `offset` if they are given. Otherwise the cursor only advances.
local reader = load(K.readers, args.name) or {ranks = {}}
local function least(field)
  local value
  for _, rank in ipairs(reader.ranks) do value = math.min(value or rank[field], rank[field]) end
  return value or 0
end

if args.claim and #reader.ranks ~= args.world_size then
  local ranks = {}
  for i = 1, args.world_size do ranks[i] = {step = least('step'), offset = least('offset')} end
  reader.ranks = ranks
end
local rank = reader.ranks[args.rank + 1]
local trainer = load(K.meta, 'pacing').trainer == args.name
if args.claim and rank.token ~= args.token then
  rank.token, rank.step, rank.offset = args.token, args.step or least('step'), args.offset or least('offset')
  if trainer then set('awaited', 0) end
elseif not rank or rank.token ~= args.token then
  return {'fenced'}
else
  rank.step, rank.offset = math.max(rank.step, args.step or 0), math.max(rank.offset, args.offset or 0)
end
call('HSET', K.readers, args.name, encode(reader))

if trainer then
  set('acked', least('step'))
  set('awaited', math.max(get('awaited'), args.awaited or 0))
  release()
  tell_scheduler({})
end
return {'ok', rank.step, rank.offset}
