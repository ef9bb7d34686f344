--include tasks/tasks
-- The pools of slots (`wire.leases.Pool`), as admission sees them. Only an agent frees a slot of an agents' pool,
-- so admission skips a task whose pool is full. The task stays queued in its lane, behind the lane's cursor and with no
-- record in `live`. `skipped:LANE:POOL` is set while there may be such tasks, and none has a lower `seq` than it.
local agent_pools = {'offered', 'named'}

local function skipped_field(lane, pool) return 'skipped:' .. lane .. ':' .. pool end

-- Returns the agents' pool of a task, or nil. `args.outside` has the config's names for `outside`, '' for the default.
-- Format 1 did not store `workflow`, so its tasks keep the ordinary slots, whose limit may matter to them.
local function pool_of(task)
  if task.workflow == 'outside' and task.batch:sub(1, #args.named_prefix) == args.named_prefix then return 'named' end
  return args.outside[task.workflow] and 'offered' or nil
end

-- Returns the first task of a lane from `seq` on, if any.
local function queued_from(lane, seq)
  local entry = call('XRANGE', lanes[lane], entry_id(seq), '+', 'COUNT', 1)[1]
  if not entry then return nil end
  local fields = fields_of(entry)
  return {seq = tonumber(string.match(entry[1], '%d+')), lane = lane, task = decode(fields.head), fields = fields}
end

-- Lists the tasks of a lane that admission comes to next: the first after its cursor, and each pool's first skipped.
local function next_in(lane)
  local heads = {queued_from(lane, get('admitted:' .. lane) + 1)}
  for _, pool in ipairs(agent_pools) do
    local first = get(skipped_field(lane, pool))
    heads[#heads + 1] = first > 0 and queued_from(lane, first) or nil
  end
  return heads
end
