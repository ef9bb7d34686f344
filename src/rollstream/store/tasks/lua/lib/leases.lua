--include tasks/ledger
-- The lease fence, which gives each sample at most one result however often it was attempted.
-- - A slice has at most one current lease: the one whose random token is in the slice's record.
-- - A commit or a revocation takes effect only if it presents that token, and it clears the token in the same script.
--   So a repeated commit changes nothing, and neither does a late one from a runner that was taken for dead.
-- - An early commit keeps the lease. It takes its samples off the slice's `todo`, so it too takes effect once.
-- - A commit needs the token and no epoch, so runners go on committing while the leader changes.

-- Returns the task and the slice if the lease is the current one, and nothing otherwise.
local function check_lease(lease)
  local task = load(K.live, text(lease.seq))
  local slice = task and task.slices and task.slices[lease.index + 1]
  if slice and slice.token == lease.token then return task, slice end
end

-- Returns the task and the slice if the lease is the current one and `lease.sample` has not been committed.
local function check_sample(lease)
  local task, slice = check_lease(lease)
  for _, sample in ipairs(task and slice.todo or {}) do
    if sample == lease.sample then return task, slice end
  end
end

-- Stores a task after a commit or a revocation, keeping `payload` if there is one. The task goes to the pipeline if it
-- has no samples left to do, and is cut short if it is closing and has no running lease.
local function save_task(seq, task, payload)
  if payload then
    hold(task, payload)
    add('work_bytes', size_of(payload))
  end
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

-- Ends a lease, and saves its task. The slice's first token stays as its `origin`, from which episode ids derive.
local function end_lease(seq, task, slice, payload)
  if #slice.todo > 0 then slice.origin = slice.origin or slice.token end
  slice.token = nil
  save_task(seq, task, payload)
end
