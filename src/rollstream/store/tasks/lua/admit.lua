--include tasks/pacing
--include tasks/tasks
-- Admits queued tasks until they have `args.samples` samples or pacing holds the next one back, and cuts each into
-- slices. Retried training tasks go first, and the rest oldest first. It stops early once it has moved
-- `args.bytes` of retried tasks' samples.
-- `args.seen` is how far the caller has read each lane. If that is behind, after a lost reply or for a new leader, the
-- script admits nothing and returns the admitted tasks that the caller has not seen. That makes it safe to repeat.
if deposed() then return {'deposed'} end

local found, cursors, behind, moved = {}, {}, false, 0
local function report(seq, record, payload)
  found[#found + 1] = {seq, record, payload}
end
local function seq_of(entry) return tonumber(string.match(entry[1], '%d+')) end

for lane, key in pairs(lanes) do
  cursors[lane] = get('admitted:' .. lane)
  local seen = args.seen[lane] or 0
  if seen < cursors[lane] then
    behind = true
    for _, entry in ipairs(call('XRANGE', key, entry_id(seen + 1), entry_id(cursors[lane]))) do
      report(seq_of(entry), call('HGET', K.live, text(seq_of(entry))), fields_of(entry).task)
    end
  end
end

-- Returns the first task of a lane that has not been admitted, if any.
local function head_of(lane)
  local entry = call('XRANGE', lanes[lane], entry_id(cursors[lane] + 1), '+', 'COUNT', 1)[1]
  if not entry then return nil end
  local fields = fields_of(entry)
  return {seq = seq_of(entry), lane = lane, task = decode(fields.head), fields = fields}
end

local function admit(head)
  local seq, task = head.seq, head.task
  task.lane, task.admitted, task.slices = head.lane, now, {}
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
  cursors[head.lane] = seq
  set('admitted:' .. head.lane, seq)
  report(seq, record, head.fields.task)
end

local wanted = (behind or call('HEXISTS', K.meta, 'full:disk') == 1) and 0 or args.samples
if wanted > 0 then
  local limit = admission_limit()
  local heads = {tasks = head_of('tasks'), retries = head_of('retries')}
  heads.evals = not evals_held() and head_of('evals')
  local function allowed(head) return head and (not limit or next_step(head.task.number) <= limit) and head end
  while wanted > 0 do
    local head = allowed(heads.retries) or allowed(heads.tasks)
    if heads.evals and (not head or (head.lane == 'tasks' and heads.evals.seq < head.seq)) then head = heads.evals end
    if not head then break end
    admit(head)
    wanted = wanted - head.task.n
    heads[head.lane] = head_of(head.lane)
    if moved >= args.bytes then
      tell_scheduler({})
      break
    end
  end
end

local timer = call('ZRANGE', K.timers, 0, 0, 'WITHSCORES')
return {'ok', found, encode({
  seen = cursors, behind = behind, closed_batches = get('closed_batches'), breaker = breaker_report(),
  slice_seconds = get('slice_ms') / 1000, slices = get('slices'),
  closes_next = timer[1], closes_in = timer[2] and tonumber(timer[2]) - now,
})}
