-- Weights. `versions` has a small record of every version, and `publications` those whose files are still kept.
local function announce() call('XADD', K.weights_news, 'MAXLEN', 1, '*', 'time', text(now)) end

-- Marks the versions that a trainer leaves behind when it goes back to `step`.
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
