--include tasks/ledger
--include tasks/memory
--include weights/staleness
-- Gives scored groups their outcomes. Only the first verdict on a result counts. Returns 1 for each that was the first.
if any_incomplete() then return INCOMPLETE end

local accepted, was_full = {}, is_full('bytes')
for i, verdict in ipairs(args.verdicts) do
  local task = load(K.live, text(verdict.seq))
  accepted[i] = task and task.result == verdict.result and 1 or 0
  if accepted[i] == 1 then
    local stale = too_old(task, verdict)
    if stale and pacing.stragglers == 'wait' and not batch_of(task.batch).closed then
      -- Pacing admits nothing that would be too old, so either the trainer has gone back to older weights, or this
      -- group was dead and has been retried with its old samples. `stragglers: wait` drops nothing, so the group is
      -- generated again.
      local head = {batch = task.batch, id = task.id, kind = task.kind, n = task.n, number = task.number}
      head.workflow = task.workflow
      requeue(head, submitted_task(task.lane, verdict.seq).task)
      remove_task(verdict.seq, task)
    else
      if stale then verdict.outcome, verdict.reason = 'stale', stale end
      settle(verdict.seq, task, verdict, #ARGV[i + 1] > 0 and ARGV[i + 1] or nil)
    end
  end
end
flush_ledger()
-- The scheduler may have to act: a dropped group lets pacing admit another, and enough delivered ones start a batch's
-- grace period.
if max_lag or was_full or call('EXISTS', K.timers) == 1 then tell_scheduler({}) end
return accepted
