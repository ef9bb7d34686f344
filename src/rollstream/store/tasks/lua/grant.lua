-- Records leases, each only on a slice that has none and whose next attempt it is. Returns 1 for each now on record.
if deposed() then return {'deposed'} end
local granted = {}
for i, lease in ipairs(args.leases) do
  local seq, index, token, attempt, runner = unpack(lease)
  local task = load(K.live, text(seq))
  local slice = task and task.slices and task.slices[index + 1]
  if slice and not slice.token and not task.closing and #slice.todo > 0 and (slice.attempt or 0) + 1 == attempt then
    slice.token, slice.attempt, slice.runner = token, attempt, runner
    call('HSET', K.live, text(seq), encode(task))
  end
  granted[i] = slice and slice.token == token and 1 or 0
end
return {'ok', granted}
