--include tasks/leases
-- Commits attempts, each with the payload of its finished samples. Returns 1 for each whose lease was still current, and 0
-- for the others. If a payload would take its group past `args.max_group_bytes`, nothing of that commit is stored, and
-- the group's size is returned for it.
if any_incomplete() then return INCOMPLETE end
local accepted, changes = {}, args.progress
local slices, seconds = 0, 0
for i, commit in ipairs(args.commits) do
  local task, slice = check_lease(commit)
  local bytes = task and commit.done and (task.bytes or 0) + size_of(ARGV[i + 1]) or 0
  accepted[i] = bytes > (args.max_group_bytes or bytes) and bytes or task and 1 or 0
  if accepted[i] == 1 then
    local done, todo = {}, {}
    for _, sample in ipairs(commit.done or {}) do done[sample] = true end
    for _, sample in ipairs(slice.todo) do
      if not done[sample] then todo[#todo + 1] = sample end
    end
    slice.todo = todo
    if commit.failure then
      slice.failures, slice.failure = (slice.failures or 0) + 1, commit.failure
    elseif #todo == 0 and task.kind == 'train' then
      slices, seconds = slices + 1, seconds + (commit.seconds or 0)
    end
    end_lease(commit.seq, task, slice, commit.done and ARGV[i + 1])
    changes[#changes + 1] = {seq = commit.seq, index = commit.index, slice = slice}
  end
end
if slices > 0 then
  add('slices', slices)
  add('slice_ms', math.ceil(seconds * 1000))
end
flush_ledger()
if #changes > 0 then tell_scheduler(changes) end
return accepted
