--include log/release
--include weights/versions
-- Moves the cursor of one rank of a named reader, and returns it.
-- With `args.claim`, the calling process takes the rank over and fences its previous owner. It goes on from the stored
-- cursor, or from `args.step` and `args.offset` if they are given. Without `args.claim`, the cursor only advances.
-- With `args.no_replay`, a claim is refused if the reader has been past `args.step`, since the run must be rewound first.
local reader = load(K.readers, args.name) or {ranks = {}}
local function least(field)
  local value
  for _, rank in ipairs(reader.ranks) do value = math.min(value or rank[field], rank[field]) end
  return value or 0
end

local handed, has_read_groups = 0, false
for _, rank in ipairs(reader.ranks) do
  handed = math.max(handed, rank.step, rank.handed or 0)
  has_read_groups = has_read_groups or rank.offset > get('rewound_offset')
end

if args.claim and #reader.ranks ~= args.world_size then
  local ranks = {}
  for i = 1, args.world_size do ranks[i] = {step = least('step'), offset = least('offset'), handed = handed} end
  reader.ranks = ranks
end
local rank = reader.ranks[args.rank + 1]
local trainer = load(K.meta, 'pacing').trainer == args.name
if args.claim and rank.token ~= args.token then
  -- The first rank to come decides for all. Those that join it later must not take its new steps for old ones.
  if args.no_replay and rank.joins ~= args.step then
    if handed > args.step or has_read_groups then return {'replay', get('rewound')} end
    for _, other in ipairs(reader.ranks) do other.joins = args.step end
  end
  rank.handed, rank.joins = math.max(rank.handed or 0, rank.step), nil
  rank.token, rank.step, rank.offset = args.token, args.step or least('step'), args.offset or rank.offset
  rank.awaited = nil
  if trainer then
    set('awaited', 0)
    set('rewinding_until', 0) -- An earlier trainer may have died while it paused the run.
  end
  if trainer and args.step and args.offset == 0 then abandon_after(args.step) end
elseif not rank or rank.token ~= args.token then
  return {'fenced'}
else
  rank.step, rank.offset = math.max(rank.step, args.step or 0), math.max(rank.offset, args.offset or 0)
  rank.awaited = math.max(rank.awaited or 0, args.awaited or 0)
  rank.handed, rank.joins = math.max(rank.handed or 0, args.handed or 0), nil
end
-- A trainer that reads groups acknowledges no steps, so a step counts as acknowledged once the cursor is past all of
-- its groups.
while trainer and (args.offset or 0) > 0 do
  local entry = call('XRANGE', K.steps, entry_id(rank.step + 1), '+', 'COUNT', 1)[1]
  local step, past = entry and decode(entry[2][2]), true
  for _, offset in ipairs(step and step.offsets or {}) do past = past and offset <= rank.offset end
  if not step or not past then break end
  rank.step = step.step
end
call('HSET', K.readers, args.name, encode(reader))

-- Most moves change neither counter, and would wake the scheduler for nothing.
local acked, awaited = least('step'), math.max(get('awaited'), args.awaited or 0)
if trainer and (args.claim or acked ~= get('acked') or awaited ~= get('awaited')) then
  set('acked', acked)
  set('awaited', awaited)
  release()
  tell_scheduler({})
end
return {'ok', rank.step, rank.offset, rank.handed}
