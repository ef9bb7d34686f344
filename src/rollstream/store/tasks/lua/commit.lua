--include tasks/leases
-- Commits attempts, each with the payload of its finished samples. Returns 1 for each whose lease was still current, and 0
-- for the others. If a payload would take its group past `args.max_group_bytes`, nothing of that commit is stored, and
-- the group's size is returned for it.
if any_incomplete() then return INCOMPLETE end
local accepted, changes = {}, args.progress
local slices, seconds = 0, 0

local function apply(commit, payload)
  local task, slice = check_lease(commit)
  -- A payload without the task relies on an earlier one, which Redis may have lost in a rollback.
  if not task or (commit.without_task and not task.parts) then return 0 end
  local done, todo = {}, {}
  for _, sample in ipairs(commit.done or {}) do done[sample] = true end
  for _, sample in ipairs(slice.todo) do
    if not done[sample] then todo[#todo + 1] = sample end
  end
  if commit.early and #todo == #slice.todo then return 1 end
  local bytes = payload and (task.bytes or 0) + size_of(payload) or 0
  if bytes > (args.max_group_bytes or bytes) then return bytes end
  slice.todo = todo
  for _, sample in ipairs(task.journalled and commit.done or {}) do end_episode(journal_name(commit.seq, sample)) end
  if commit.early then
    save_task(commit.seq, task, payload)
    return 1
  end
  if commit.failure then
    slice.failures, slice.failure = (slice.failures or 0) + 1, commit.failure
  elseif #todo == 0 and task.kind == 'train' and not commit.resumed then
    slices, seconds = slices + 1, seconds + (commit.seconds or 0)
  end
  end_lease(commit.seq, task, slice, payload)
  changes[#changes + 1] = {seq = commit.seq, index = commit.index, slice = slice}
  return 1
end

for i, commit in ipairs(args.commits) do accepted[i] = apply(commit, commit.done and ARGV[i + 1]) end
if slices > 0 then
  add('slices', slices)
  add('slice_ms', math.ceil(seconds * 1000))
end
flush_ledger()
if #changes > 0 then tell_scheduler(changes) end
return accepted
