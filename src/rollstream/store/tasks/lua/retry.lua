--include tasks/ledger
-- Moves dead tasks back to the queue, with their samples if they died after generation. It stops after
-- `args.bytes` of payloads. Returns how many tasks were dead, and how many of `args.seqs` it has been through.
local retried, seen, moved = 0, 0, 0

-- Removes and returns a dead task's kept samples, and the record of their `bytes` and `blobs`.
local function take_samples(name)
  local held = load(K.dead_samples, name)
  -- Format 1 kept the samples with the task, and did not count them.
  local key = held and K.dead_samples or K.dead_tasks
  local sizes, parts = unpack(call('HMGET', key, name .. ':sizes', name .. ':parts'))
  call('HDEL', key, name, name .. ':sizes', name .. ':parts')
  return sizes, parts, held or {}
end

for _, seq in ipairs(args.seqs) do
  if moved >= args.bytes then break end
  seen = seen + 1
  local name = text(seq)
  local dead = load(K.dead, name)
  if dead then
    local payload, n, workflow = unpack(call('HMGET', K.dead_tasks, name, name .. ':n', name .. ':workflow'))
    local sizes, parts, held = take_samples(name)
    local batch = count(dead.batch, 'dead', -1)
    local head = {batch = dead.batch, id = dead.task_id, kind = dead.kind, n = tonumber(n), number = batch.number}
    head.workflow = workflow or nil
    head.bytes, head.blobs, moved = held.bytes, held.blobs, moved + #payload + #(parts or '')
    if parts then requeue(head, payload, 'sizes', sizes, 'parts', parts) else requeue(head, payload) end
    call('HDEL', K.dead, name)
    call('HDEL', K.dead_tasks, name, name .. ':n', name .. ':workflow')
    journal('retried', {seq = seq, batch = dead.batch, task_id = dead.task_id})
    retried = retried + 1
  end
end
flush_ledger()
if retried > 0 then
  reset_breaker()
  tell_scheduler({})
end
return {retried, seen}
