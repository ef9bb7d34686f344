-- Helpers for weight versions. `versions` has a small record of every version, and `publications` has those whose files
-- are still kept.

-- Wakes the processes that wait for a publication or for the leader's report.
local function wake_waiters() call('XADD', K.weights_news, 'MAXLEN', 1, '*', 'time', text(now)) end

-- Marks the versions later than `step` as abandoned, when the trainer has gone back to that step.
local function abandon_after(step)
  for number = get('version'), 1, -1 do
    local version = load(K.versions, text(number))
    if version and not version.abandoned and version.state ~= 'refused' then
      if version.step <= step then return end
      version.abandoned = true
      call('HSET', K.versions, text(number), encode(version))
    end
  end
end

-- Returns the `Version.count` of a publication at `step` that follows version `latest`. The publication that a restored
-- trainer begins with adds nothing to the count, so that a restart does not shift `eval.every`.
local function publication_count(step, latest)
  -- A run that declares no trainer has no `sync_every`, and its steps may be mere labels.
  local sync_every = load(K.meta, 'pacing').sync_every
  if not sync_every then return nil end
  local before, went_back = {step = 0, count = 0}, false
  for number = latest, 1, -1 do
    local version = load(K.versions, text(number))
    if version and not version.abandoned then
      if version.step <= step then
        before = {step = version.step, count = version.count or number}
        break
      end
      went_back = went_back or version.state ~= 'refused'
    elseif number == latest then
      went_back = true
    end
  end
  -- A trainer that has kept to `sync_every` publishes between two multiples of it only when restored there.
  local syncs = math.floor(before.step / sync_every)
  local between = before.count > 0 and before.count <= syncs and math.floor(step / sync_every) == syncs
  return before.count + ((went_back or between or step == before.step) and 0 or 1)
end

-- Stores the record of a version, given its `Published`, and abandons those that it goes back past.
local function add_version(published, state)
  local count = publication_count(published.step, published.version - 1)
  abandon_after(published.step)
  local version = {step = published.step, name = published.name, state = state, count = count}
  call('HSET', K.versions, text(published.version), encode(version))
end
