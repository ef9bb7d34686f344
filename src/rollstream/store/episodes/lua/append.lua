--include tasks/leases
--include weights/staleness
-- Adds a batch to each of several journals. The payloads are the batches' pieces, in order. Returns a code for each:
-- `ok`, `fenced`, or `gap` if Redis lacks earlier batches.
local codes, payload = {}, 1

local function append(write)
  local task, slice = check_sample(write)
  if not task then return 'fenced' end
  local name = journal_name(write.seq, write.sample)
  local head = load(K.episodes, name)
  if head and head.episode < write.episode then
    end_episode(name)
    call('ZREM', K.episode_steps, name)
    head = nil
  end
  head = head or {episode = write.episode, batches = 0, pieces = 0, bytes = 0}
  if write.episode < head.episode or write.batch <= head.batches then return 'ok' end
  if write.whole then drop_pieces(name, head) elseif write.batch > head.batches + 1 then return 'gap' end
  for i = payload + 1, payload + write.pieces do
    head.pieces, head.bytes = head.pieces + 1, head.bytes + #ARGV[i]
    call('HSET', K.episodes, name .. ':' .. head.pieces, ARGV[i])
    add('episode_bytes', #ARGV[i])
  end
  head.batches, head.cleanup, head.runner = write.batch, write.cleanup or head.cleanup, slice.runner
  call('HSET', K.episodes, name, encode(head))
  if not task.journalled then
    task.journalled = true
    call('HSET', K.live, text(write.seq), encode(task))
  end
  local step = max_lag and task.kind == 'train' and oldest_step(write.versions or {})
  if step then call('ZADD', K.episode_steps, step, name) end
  return 'ok'
end

for i, write in ipairs(args.writes) do
  codes[i] = append(write)
  payload = payload + write.pieces
end
cancel_stale()
return codes
