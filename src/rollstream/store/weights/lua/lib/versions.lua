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
