--refused when out of memory
--include steps
-- Queues a batch whole. The payloads are its tasks.
local known = load(K.batches, args.batch)
if known then return known.digest == args.digest and 'repeat' or 'conflict' end

local size = #args.ids
local first = add('seq', size) - size + 1
local batch = {
  kind = args.kind, size = size, pending = size, digest = args.digest, first_seq = first, closing = args.closing,
  outcomes = {delivered = 0, evaluated = 0, filtered = 0, stale = 0, cancelled = 0, dead = 0},
}
if args.kind == 'train' then
  batch.number = add('train_batches', 1)
  if not per_step then call('RPUSH', K.batch_order, args.batch) end
  set('ended', 0)
end
batch.position = journal('submitted', {
  batch = args.batch, kind = args.kind, size = size, digest = args.digest, first_seq = first, closing = args.closing,
})
local lane = args.kind == 'eval' and K.evals or K.tasks
for i, id in ipairs(args.ids) do
  local head = {batch = args.batch, id = id, kind = args.kind, n = args.ns[i], number = batch.number}
  call('XADD', lane, entry_id(first + i - 1), 'head', encode(head), 'task', ARGV[i + 1])
end
call('HSET', K.batches, args.batch, encode(batch))
add('submitted', size)
add('pending:' .. args.kind, size)
if args.closing and args.closing.deadline then call('ZADD', K.timers, now + args.closing.deadline, args.batch) end
tell_scheduler({})
return 'ok'
