--include tasks/ledger
-- The fence: a lease may act only while its token is the one on record. Returns the task and the slice if so.
local function holder(lease)
  local task = load(K.live, text(lease.seq))
  local slice = task and task.slices and task.slices[lease.index + 1]
  if slice and slice.token == lease.token then return task, slice end
end

-- Ends a lease, keeping `payload` if there is one, and moves its task on where that was the last thing it waited for.
local function end_lease(seq, task, slice, payload)
  slice.token = nil
  local whole, running = true, false
  for _, other in ipairs(task.slices) do
    whole, running = whole and #other.todo == 0, running or other.token ~= nil
  end
  if task.closing and not running then return settle_partial(seq, task, payload) end
  if whole then
    assemble(seq, task, payload)
  elseif payload then
    task.parts = (task.parts or 0) + 1
    call('HSET', K.parts, part_name(seq, task.parts), payload)
  end
  call('HSET', K.live, text(seq), encode(task))
end
