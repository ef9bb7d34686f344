--include tasks/pacing
-- Decides which batches a Redis at `maxmemory` still takes: those without which the trainer could never go on, and so
-- never free any memory.

local REFUSAL_MS = 5000 -- How long a refusal is remembered, which is longer than the archiver's checks are apart.

local function is_awaited()
  -- A publication may be waiting for an eval, which the feeder submits only after its earlier batches.
  if args.from_feeder and (args.kind == 'eval' or call('GET', K.publishing) == 'held') then return true end
  local none_queued = get('pending:train') == call('ZCARD', K.inflight)
  return args.kind == 'train' and none_queued and next_step(get('train_batches') + 1) <= get('awaited')
end

-- Returns Redis's error if it refuses the script's writes, and nil otherwise. `repeated` is for a batch that it has.
-- Redis checks its memory only until a script's first write, and a deletion is a write that it never refuses.
local function refusal(repeated)
  local reply = redis.pcall('HSET', K.meta, 'format', get('format'))
  if type(reply) ~= 'table' then return end
  if not string.find(reply.err, 'OOM', 1, true) then return reply end
  call('HDEL', K.meta, 'no such field')
  if repeated or is_awaited() then return end
  call('SET', K.refused, 1, 'PX', REFUSAL_MS)
  return reply
end
