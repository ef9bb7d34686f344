--include tasks/ledger
-- Gives tasks the outcome `dead`, unless they have ended or reached the pipeline meanwhile.
if deposed() then return {'deposed'} end
local changes = {}
for _, death in ipairs(args.deaths) do
  local task = load(K.live, text(death.seq))
  if task and not task.scoring then
    settle(death.seq, task, {outcome = 'dead', reason = death.reason, traceback = death.traceback})
    changes[#changes + 1] = {seq = death.seq}
  end
end
flush_ledger()
if #changes > 0 then tell_scheduler(changes) end
return {'ok'}
