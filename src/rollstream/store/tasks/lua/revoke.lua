--include tasks/leases
-- Takes leases back, noting what the scheduler now suspects of each slice. It uses up no attempt.
if deposed() then return {'deposed'} end
local changes = {}
for _, lease in ipairs(args.leases) do
  local task, slice = holder(lease)
  if task then
    slice.crashes, slice.company, slice.solo_crashes = lease.crashes, lease.company, lease.solo_crashes
    end_lease(lease.seq, task, slice)
    changes[#changes + 1] = {seq = lease.seq, index = lease.index, slice = slice}
  end
end
balance()
if #changes > 0 then tell_scheduler(changes) end
return {'ok'}
