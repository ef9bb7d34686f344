--include tasks/leases
-- Commits attempts, each with the payload of its finished samples. Returns 1 for each whose lease was still current.
local accepted, changes = {}, args.progress
local slices, seconds = 0, 0
for i, commit in ipairs(args.commits) do
  local task, slice = check_lease(commit)
  accepted[i] = task and 1 or 0
  if task then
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
