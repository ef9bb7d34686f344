--runs without the run
-- Ends a restore: puts back the work that was unfinished at the archive's end, and lets other scripts run again.
-- The payloads are the last journal record, then the tasks of `args.dead`, then those of `args.retried`.
if get('restoring') ~= 1 or get('position') ~= args.position then return end
--include recovery/losses
--include recovery/checkpoints
for _, mark in ipairs({{'archived', 'position'}, {'archived_offset', 'offset'}, {'archived_step', 'sealed'}}) do
  set(mark[1], get(mark[2]))
end
-- The last record goes back in, since a reader turns to the archive only for what precedes Redis's first record.
if args.position > 0 then call('XADD', K.journal, entry_id(args.position), 'record', ARGV[2]) end
call('XGROUP', 'CREATE', K.results, 'pipeline', '0', 'MKSTREAM')

set('places', get('offset'))
for _, group in ipairs(args.unsealed) do
  local score = per_step and group.offset or math.max(batch_of(group.batch).number, get('sealed') + 1)
  call('ZADD', K.unsealed, score, text(group.offset) .. ':' .. text(group.size))
end

for i, dead in ipairs(args.dead) do
  local name = text(dead.outcome.seq)
  call('HSET', K.dead, name, encode(dead.outcome))
  call('HSET', K.dead_tasks, name, ARGV[i + 2], name .. ':n', dead.n)
  if dead.workflow then call('HSET', K.dead_tasks, name .. ':workflow', dead.workflow) end
end
for i, dead in ipairs(args.retried) do
  local outcome = dead.outcome
  local head = {batch = outcome.batch, id = outcome.task_id, kind = outcome.kind, n = dead.n, workflow = dead.workflow}
  head.number = batch_of(outcome.batch).number
  requeue(head, ARGV[#args.dead + i + 2])
end

-- The archive holds no unfinished tasks, so those leave the ledger until their batch is submitted again.
for id, finished in pairs(args.open) do
  local batch = batch_of(id)
  local lost = batch.size - (batch.earlier or 0) - #finished
  if lost > 0 then
    batch.lost = lost
    call('HSET', K.finished, id, encode(finished))
    count_lost(batch, lost)
  elseif batch.pending == 0 then
    close(id, 'complete')
  end
end

for id, task_ids in pairs(args.missing) do mark_missing(id, task_ids) end
for _, id in ipairs(args.reopened) do
  if batch_of(id).pending == 0 then close(id, 'complete') end
end

for name, fields in pairs(args.checkpoints) do checkpoint(name, fields) end
if pacing.trainer then
  set('acked', math.min(args.trained, get('sealed')))
  -- The archive does not say which steps were handed out, but those that the trainer published weights for were.
  local rank = {step = get('acked'), offset = 0, handed = math.min(args.published_step, get('sealed'))}
  call('HSET', K.readers, pacing.trainer, encode({ranks = {rank}}))
end
-- A feeder that has finished is no longer running, and so cannot signal the end of the data again.
if args.ended_at == get('submitted') and get('lost') == 0 then set('ended', 1) end
flush_ledger()
seal_ready()
call('HDEL', K.meta, 'restoring')
call('HSET', K.meta, 'format', args.format, 'created', text(now), 'restored', text(now))
