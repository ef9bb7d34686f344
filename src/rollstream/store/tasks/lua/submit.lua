--refused when out of memory
--include tasks/awaited
--include tasks/ledger
-- Queues a whole batch, whose tasks are the payloads. For a batch that a restore or a repair left incomplete, it queues
-- only the tasks that were lost. A batch that a rewind withdrew is entered anew, without the tasks that it has kept.
-- A feeder passes `args.rewound`, and is ignored if it has yet to learn of the latest rewind.
if args.rewound and args.rewound ~= get('rewound') then return 'repeat' end
local batch = load(K.batches, args.batch)
local is_kept, indexes, withdrawn = {}, {}, nil
for _, id in ipairs(batch and batch.kept or {}) do is_kept[id] = true end
for i, id in ipairs(args.ids) do
  if not is_kept[id] then indexes[#indexes + 1] = i end
end
if batch and batch.withdrawn then
  if #indexes == 0 then return 'repeat' end
  batch, withdrawn = nil, batch
end
local refused = refusal(batch and not batch.lost)
if refused then return refused end
if batch and batch.digest ~= args.digest then return 'conflict' end
if batch and not batch.lost then return 'repeat' end
local full = call('HGET', K.meta, 'full:disk')
if full then return redis.error_reply('FULL ' .. full) end

if args.kind == 'train' and not args.from_feeder and get('pending:train') == 0 and tripped() then reset_breaker() end

local size, skipped, missing = #indexes, {}, {}
local first = add('seq', size) - size + 1
if batch then
  local finished = load(K.finished, args.batch)
  for _, id in ipairs(finished or args.ids) do skipped[id] = true end
  for _, id in ipairs(load(K.missing, args.batch) or {}) do missing[id] = true end
  call('HDEL', K.finished, args.batch)
  call('HDEL', K.missing, args.batch)
  count_lost(batch, -batch.lost)
  batch.first_seq, batch.lost = finished and first or batch.first_seq, nil
else
  local submission = {
    batch = args.batch, kind = args.kind, size = size, digest = args.digest, first_seq = first, closing = args.closing,
    rows = args.rows, stage = args.stage, epochs = args.epochs,
  }
  batch = new_batch(args.batch, submission, withdrawn)
  batch.position = journal('submitted', submission)
end
if args.kind == 'train' then set('ended', 0) end
local lane = args.kind == 'eval' and K.evals or K.tasks
for place, i in ipairs(indexes) do
  local id = args.ids[i]
  local head = {batch = args.batch, id = id, kind = args.kind, n = args.ns[i], number = batch.number}
  head.workflow = args.workflows[i]
  if missing[id] then
    requeue(head, ARGV[i + 1])
  elseif not skipped[id] then
    call('XADD', lane, entry_id(first + place - 1), 'head', encode(head), 'task', ARGV[i + 1])
  end
end
call('HSET', K.batches, args.batch, encode(batch))
if args.closing and args.closing.deadline and not batch.closed then
  call('ZADD', K.timers, now + args.closing.deadline, args.batch)
end
tell_scheduler({})
return 'ok'
