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
    local stale, payload = too_old(task, verdict), #ARGV[i + 1] > 0 and ARGV[i + 1] or nil
    if stale then
      end_stale(verdict.seq, task, stale, verdict, payload)
    else
      settle(verdict.seq, task, verdict, payload)
    end
  end
end
flush_ledger()
-- The scheduler may have to act: a dropped group lets pacing admit another, and enough delivered ones start a batch's
-- grace period.
if max_lag or was_full or call('EXISTS', K.timers) == 1 then tell_scheduler({}) end
return accepted
