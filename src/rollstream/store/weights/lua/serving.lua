--include log/journal
--include weights/versions
-- Stores the leader's report on the engines: what they serve, which versions are now loaded or refused, and whose files
-- are gone. `args.step` is the trainer step of the oldest weights that they serve.
if deposed() then return {'deposed'} end

local function conclude(number, state, error)
  local version = load(K.versions, text(number))
  if not version or version.state ~= 'loading' then return end
  version.state, version.error = state, error
  call('HSET', K.versions, text(number), encode(version))
  if error then
    journal('refused', {version = number, reason = error})
  elseif number >= get('awaited_version') and not version.abandoned then
    set('awaited_version', 0)
  end
end
for _, number in ipairs(args.loaded) do conclude(number, 'loaded') end
for _, refusal in ipairs(args.refused) do conclude(refusal[1], 'refused', refusal[2]) end
for _, number in ipairs(args.pruned) do call('HDEL', K.publications, text(number)) end

if args.step then
  local step = args.step
  -- The trainer may have published older weights since the leader read the versions.
  for _, number in ipairs(call('HKEYS', K.publications)) do
    local version = load(K.versions, number)
    if version.state == 'loading' then step = math.min(step, version.step) end
  end
  set('weights_step', step)
end
call('HSET', K.weights, 'serving', ARGV[2])
wake_waiters()
tell_scheduler({})
return {'ok'}
