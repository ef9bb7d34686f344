--include tasks/ledger
-- The staleness bound, as it applies to a group that has been generated.

-- Returns the reason if a group is too stale for the step that it would join, and false otherwise.
local function too_old(task, verdict)
  if not max_lag or verdict.outcome ~= 'delivered' then return false end
  local weights = load(K.versions, text(verdict.summary.oldest_version or 0))
  local step, weights_step = target_step(task, batch_of(task.batch)), weights and weights.step or 0
  return step - weights_step > max_lag and
    'made by the weights of step ' .. text(weights_step) .. ', too old for step ' .. text(step)
end
