--include tasks/ledger
-- Moves dead tasks back to the queue, with their samples if they died after generation. Returns how many were dead.
local retried = 0
for _, seq in ipairs(args.seqs) do
  local name = text(seq)
  local dead = load(K.dead, name)
  if dead then
    local names = {name, name .. ':n', name .. ':sizes', name .. ':parts'}
    local payload, n, sizes, parts = unpack(call('HMGET', K.dead_tasks, unpack(names)))
    local batch = count(dead.batch, 'dead', -1)
    local head = {batch = dead.batch, id = dead.task_id, kind = dead.kind, n = tonumber(n), number = batch.number}
    if parts then requeue(head, payload, 'sizes', sizes, 'parts', parts) else requeue(head, payload) end
    call('HDEL', K.dead, name)
    call('HDEL', K.dead_tasks, unpack(names))
    journal('retried', {seq = seq, batch = dead.batch, task_id = dead.task_id})
    retried = retried + 1
  end
end
flush_ledger()
if retried > 0 then
  reset_breaker()
  tell_scheduler({})
end
return retried
