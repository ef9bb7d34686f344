--include tasks/ledger
-- The staleness bound, as it applies to tokens that have been generated.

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

local function stale_reason(weights_step, step)
  return 'made by the weights of step ' .. text(weights_step) .. ', too old for step ' .. text(step)
end

-- Returns the reason if a group is too stale for the step that it would join, and false otherwise.
local function too_old(task, verdict)
  if not max_lag or verdict.outcome ~= 'delivered' then return false end
  local _, _, versions = unpack(verdict.layout or {})
  local step, weights_step = target_step(task, batch_of(task.batch)), oldest_step(versions or {})
  -- A group that a workflow built with no spans names no weights. Generating it again would change nothing.
  if not weights_step then return false end
  return step - weights_step > max_lag and stale_reason(weights_step, step)
end

-- Ends a task that is too stale. `verdict` and `payload` are as for `settle`.
local function end_stale(seq, task, reason, verdict, payload)
  if pacing.stragglers == 'wait' and not batch_of(task.batch).closed then
    -- Pacing admits nothing that would be too old, so either the trainer has gone back to older weights, or this
    -- group was dead and has been retried with its old samples. `stragglers: wait` drops nothing, so the group is
    -- generated again.
    local head = {batch = task.batch, id = task.id, kind = task.kind, n = task.n, number = task.number}
    head.workflow = task.workflow
    requeue(head, submitted_task(task.lane, seq).task)
    remove_task(seq, task)
  else
    verdict.outcome, verdict.reason = 'stale', reason
    settle(seq, task, verdict, payload)
  end
end

-- Ends the running tasks that have a turn which is too stale even for the next step to be sealed. The scheduler then
-- stops their attempts.
local function cancel_stale()
  if not max_lag then return end
  local step, changes = get('sealed') + 1, {}
  local found = call('ZRANGE', K.episode_steps, '-inf', '(' .. text(step - max_lag), 'BYSCORE', 'WITHSCORES')
  for i = 1, #found, 2 do
    local seq = tonumber(string.match(found[i], '%d+'))
    local task = load(K.live, text(seq))
    if task then
      end_stale(seq, task, stale_reason(tonumber(found[i + 1]), step) .. ', and cancelled', {})
      changes[#changes + 1] = {seq = seq}
    end
  end
  flush_ledger()
  if #changes > 0 then tell_scheduler(changes) end
end
