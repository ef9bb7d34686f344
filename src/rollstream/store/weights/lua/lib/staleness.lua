--include tasks/ledger
-- The staleness bound, as it applies to a group that has been generated.

-- Returns the oldest trainer step among these versions, or nil if there are none. After a trainer's restore, that is not
-- the step of the lowest version.
local function oldest_step(versions)
  local oldest
  for _, number in ipairs(versions) do
    local version = load(K.versions, text(number))
    oldest = math.min(oldest or math.huge, version and version.step or 0)
  end
  return oldest
end

-- Returns the reason if a group is too stale for the step that it would join, and false otherwise.
local function too_old(task, verdict)
  if not max_lag or verdict.outcome ~= 'delivered' then return false end
  local _, _, versions = unpack(verdict.layout or {})
  local step, weights_step = target_step(task, batch_of(task.batch)), oldest_step(versions or {})
  -- A group that a workflow built with no spans names no weights. Generating it again would change nothing.
  if not weights_step then return false end
  return step - weights_step > max_lag and
    'made by the weights of step ' .. text(weights_step) .. ', too old for step ' .. text(step)
end
