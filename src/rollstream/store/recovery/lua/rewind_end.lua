--include log/release
--include recovery/checkpoints
--include recovery/rewind
-- Journals the `Rewound` record `args.record`, which was worked out from the journal up to position `args.after`.
-- It does nothing, and returns 0, unless the journal still ends there, is all archived, and no task is admitted.
-- The payloads are the tasks of `args.requeued`.
if get('position') ~= args.after or get('archived') ~= args.after or call('HLEN', K.live) > 0 then return 0 end
if get('rewound') ~= args.rewound then return 0 end
local record, withdrawn = args.record, {}
journal('rewound', record)
count_rewind(record)

local function forget_dead(name)
  local held = load(K.dead_samples, name) or {}
  add('dead_bytes', -(held.bytes or 0))
  release_blobs(held.blobs or {})
  call('HDEL', K.dead, name)
  call('HDEL', K.dead_tasks, name, name .. ':n', name .. ':workflow', name .. ':sizes', name .. ':parts')
  call('HDEL', K.dead_samples, name, name .. ':sizes', name .. ':parts')
end
for _, change in ipairs(record.batches or {}) do
  withdrawn[change.batch] = change.withdrawn
  for _, seq in ipairs(change.dead or {}) do forget_dead(text(seq)) end
end

-- Tasks that run again join the retried ones in the order of their batches, since pacing admits a lane in order.
local again = {}
for index, head in ipairs(args.requeued) do again[index] = {index = index, head = head, task = ARGV[index + 1]} end
for lane, key in pairs(lanes) do
  local entries = (lane == 'retries' or next(withdrawn)) and call('XRANGE', key, '-', '+', 'COUNT', 1000) or {}
  while #entries > 0 do
    for _, entry in ipairs(entries) do
      local fields = fields_of(entry)
      local head = decode(fields.head)
      if withdrawn[head.batch] or lane == 'retries' then
        head.lane = lane
        remove_task(tonumber(string.match(entry[1], '%d+')), head)
        head.lane, head.bytes, head.blobs = nil, nil, nil
        if not withdrawn[head.batch] then again[#again + 1] = {index = #again + 1, head = head, task = fields.task} end
      end
    end
    entries = call('XRANGE', key, '(' .. entries[#entries][1], '+', 'COUNT', 1000)
  end
end
table.sort(again, function(a, b)
  local first, second = batch_of(a.head.batch).position, batch_of(b.head.batch).position
  return first < second or (first == second and a.index < b.index)
end)
for _, one in ipairs(again) do
  one.head.number = batch_of(one.head.batch).number
  requeue(one.head, one.task)
end

-- The archive has every group and step. The stream of steps is deleted, since its numbers are about to be used again.
call('DEL', K.steps)
call('XTRIM', K.experiences, 'MAXLEN', 0)
release_range(K.experience_blobs, 0, get('offset'))
set('bytes', 0)

-- Any reader that has been handed a superseded step is fenced. The trainer's ranks claim their cursors next.
for _, name in ipairs(call('HKEYS', K.readers)) do
  local reader = load(K.readers, name)
  for index, rank in ipairs(reader.ranks) do
    if name == pacing.trainer then
      reader.ranks[index] = {step = record.step, offset = 0}
    elseif math.max(rank.step, rank.handed or 0) > record.step then
      reader.ranks[index] = {step = math.min(rank.step, record.step), offset = rank.offset}
    end
  end
  call('HSET', K.readers, name, encode(reader))
end
checkpoint('trainer', args.checkpoint)
set('acked', record.step)
set('awaited', 0)
set('rewinding_until', 0)
flush_ledger()
wake_waiters()
tell_scheduler({})
return 1
