--include tasks/leases
-- Revokes leases, and stores each slice's crash counts. A revocation does not count as a failure against `retries`.
if deposed() then return {'deposed'} end
local changes = {}
for _, lease in ipairs(args.leases) do
  local task, slice = check_lease(lease)
  if task then
    slice.crashes, slice.company, slice.solo_crashes = lease.crashes, lease.company, lease.solo_crashes
    slice.engine_loss = lease.engine_loss
    end_lease(lease.seq, task, slice)
    changes[#changes + 1] = {seq = lease.seq, index = lease.index, slice = slice}
  end
end
flush_ledger()
if #changes > 0 then tell_scheduler(changes) end
return {'ok'}
