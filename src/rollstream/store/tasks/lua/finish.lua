--include tasks/ledger
--include tasks/memory
--include weights/staleness
-- Gives scored groups their outcomes. Only the first verdict on a result counts. Returns 1 for each that was the first.
-- With `args.revision` there is one verdict, whose payload is made from the one blob of its result.
if args.revision then
  local verdict = args.verdicts[1]
  local task = load(K.live, text(verdict.seq))
  if not task or task.result ~= verdict.result then return {0} end
  if not task.blobs or #task.blobs ~= 1 or task.blobs[1] ~= args.revision.base then return INCOMPLETE end
  revise_blob(args.revision)
  task.blobs = nil
  call('HSET', K.live, text(verdict.seq), encode(task))
elseif any_incomplete() then
  return INCOMPLETE
end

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
