--include tasks/ledger
-- Gives a batch's lost tasks the outcome `cancelled`, for a user who will not submit them again.
local batch = batch_of(args.batch)
if not batch or not batch.lost then return end
-- The archive does not have the ids of tasks that never had an outcome, so those are numbered.
local ids = load(K.missing, args.batch) or {}
for i = 1, batch.lost - #ids do ids[#ids + 1] = '(lost ' .. i .. ')' end
call('HDEL', K.finished, args.batch)
call('HDEL', K.missing, args.batch)
count_lost(batch, -batch.lost)
batch.lost = nil
for _, id in ipairs(ids) do
  count(args.batch, 'cancelled', 1)
  batch.last_position = journal('outcome', {
    seq = add('seq', 1), batch = args.batch, task_id = id, kind = batch.kind, outcome = 'cancelled', reason = args.reason,
  })
end
flush_ledger()
