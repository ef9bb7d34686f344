--include tasks/pacing
--include tasks/pools
--include weights/staleness
-- Admits queued tasks until they have `args.samples` samples or pacing holds the next one back, and cuts each into
-- slices. Retried training tasks go first, and the rest oldest first. It stops early once it has moved
-- `args.bytes` of retried tasks' samples.
-- The tasks of outside agents count against `args.agent_samples` instead, by pool, and are skipped if that is used up.
-- `args.seen` is how far the caller has read each lane. If that is behind, after a lost reply or for a new leader, the
-- script admits nothing and returns the admitted tasks that the caller has not seen. That makes it safe to repeat.
if deposed() then return {'deposed'} end
cancel_stale()

local found, cursors, behind, moved = {}, {}, false, 0
local function report(seq, record, payload)
  found[#found + 1] = {seq, record, payload}
end

-- The cursor `late` counts the tasks that were admitted after they had been skipped.
for _, name in ipairs({'tasks', 'evals', 'retries', 'late'}) do
  cursors[name] = get('admitted:' .. name)
  behind = behind or (args.seen[name] or 0) < cursors[name]
end
if behind then
  local live = call('HGETALL', K.live)
  for i = 1, #live, 2 do
    local seq, task = tonumber(live[i]), decode(live[i + 1])
    if (task.late or seq) > (args.seen[task.late and 'late' or task.lane] or 0) then
      task.pool = pool_of(task)
      report(seq, encode(task), submitted_task(task.lane, seq).task)
    end
  end
  table.sort(found, function(a, b) return a[1] < b[1] end)
end

local function advance(name, to)
  cursors[name] = to
  set('admitted:' .. name, to)
end

-- Returns the first task of a lane that has been neither admitted nor skipped, if any.
local function head_of(lane) return queued_from(lane, cursors[lane] + 1) end

local function admit(head)
  local seq, task = head.seq, head.task
  task.lane, task.admitted, task.slices, task.pool = head.lane, now, {}, pool_of(task)
  if task.kind == 'train' then
    task.place = add('places', 1)
    call('ZADD', K.inflight, task.place, text(seq))
  end
  -- A retried task that kept its samples goes straight to the pipeline.
  if head.fields.parts then
    task.result = call('XADD', K.results, '*', 'seq', text(seq), 'sizes', head.fields.sizes, 'parts', head.fields.parts)
    task.scoring = true
    add('scoring', 1)
    add('dead_bytes', -(task.bytes or 0))
    add('work_bytes', task.bytes or 0)
    moved = moved + #head.fields.parts
  else
    for sample = 0, task.n - 1 do
      if sample % args.slice_size == 0 then task.slices[#task.slices + 1] = {todo = {}} end
      table.insert(task.slices[#task.slices].todo, sample)
    end
  end
  local record = encode(task)
  call('HSET', K.live, text(seq), record)
  report(seq, record, head.fields.task)
end

local limit, wanted, agent_samples, passed = admission_limit(), args.samples, args.agent_samples, 0

local function allowed(head)
  if not head or head.lane == 'evals' then return head and not evals_held() and head end
  return (not limit or next_step(head.task.number) <= limit) and head
end

-- Returns whether the script has done enough for one call, and if so has the scheduler call again.
local function must_stop()
  local stop = moved >= args.bytes or passed >= args.bytes
  if stop then tell_scheduler({}) end
  return stop
end

-- Counts the work of reading a task that is not admitted.
local function pass(head) passed = passed + math.max(#head.fields.task, args.bytes / 1024) end

local function admit_skipped(lane, pool)
  local field = skipped_field(lane, pool)
  while get(field) > 0 and (agent_samples[pool] or 0) > 0 and not must_stop() do
    local head = queued_from(lane, get(field))
    if not head or head.seq > cursors[lane] then return call('HDEL', K.meta, field) end
    -- A task whose workflow the config has redefined since it was skipped is in no agents' pool, and must not be lost.
    if call('HEXISTS', K.live, text(head.seq)) == 1 or (pool_of(head.task) or 'offered') ~= pool then
      pass(head)
    elseif allowed(head) then
      advance('late', cursors.late + 1)
      head.task.late, agent_samples[pool] = cursors.late, agent_samples[pool] - head.task.n
      admit(head)
    else
      return
    end
    set(field, head.seq + 1)
  end
end

local function admit_queued()
  local heads = {tasks = head_of('tasks'), evals = head_of('evals'), retries = head_of('retries')}
  while wanted > 0 and not must_stop() do
    local head = allowed(heads.retries) or allowed(heads.tasks)
    if allowed(heads.evals) and (not head or (head.lane == 'tasks' and heads.evals.seq < head.seq)) then
      head = heads.evals
    end
    if not head then return end
    local pool = not head.fields.parts and pool_of(head.task)
    if not pool then
      wanted = wanted - head.task.n
      admit(head)
    elseif get(skipped_field(head.lane, pool)) == 0 and (agent_samples[pool] or 0) > 0 then
      agent_samples[pool] = agent_samples[pool] - head.task.n
      admit(head)
    else
      call('HSETNX', K.meta, skipped_field(head.lane, pool), text(head.seq))
      pass(head)
    end
    advance(head.lane, head.seq)
    heads[head.lane] = head_of(head.lane)
  end
end

if not behind and call('HEXISTS', K.meta, 'full:disk') == 0 then
  for _, pool in ipairs(agent_pools) do
    for _, lane in ipairs({'retries', 'evals', 'tasks'}) do admit_skipped(lane, pool) end
  end
  if wanted > 0 then admit_queued() end
end

local timer = call('ZRANGE', K.timers, 0, 0, 'WITHSCORES')
return {'ok', found, encode({
  seen = cursors, behind = behind, closed_batches = get('closed_batches'), breaker = breaker_report(),
  slice_seconds = get('slice_ms') / 1000, slices = get('slices'),
  runners = tonumber(call('HGET', K.notes, 'runners')),
  closes_next = timer[1], closes_in = timer[2] and tonumber(timer[2]) - now,
})}
