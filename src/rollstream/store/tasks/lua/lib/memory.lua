--include log/steps
-- Compares what the run holds in Redis with `max_bytes`. Each byte is in one of these counters:
-- - `work_bytes` (committed samples that await their group's verdict) and `unowned_bytes` (blobs on their way in or
--   out). The pipeline frees them.
-- - `episode_bytes` (the journals of running samples). The runners free them, by finishing.
-- - `bytes` (kept groups). The archive frees the `unarchived_bytes` among them, and the trainer the rest.
-- - `dead_bytes` (dead groups' samples) and `other_bytes` (all else, such as queued tasks). No pause would free them,
--   so they only shrink the room for the others, and to no less than a quarter of `max_bytes`.
local function room()
  return math.max(pacing.max_bytes - get('dead_bytes') - get('other_bytes'), pacing.max_bytes / 4)
end

-- Returns whether `bytes` of groups reach `limit`. The task with the largest blobs is left out, so that one large group
-- never stops the small ones.
local function reaches(bytes, limit)
  return bytes >= limit and bytes - (call('ZRANGE', K.blob_totals, -1, -1, 'WITHSCORES')[2] or 0) >= limit
end

-- Returns whether the journals and the groups in the pipeline, with those in `counter`, leave no room.
local function is_full(counter)
  local bytes = get('work_bytes') + get('unowned_bytes') + get('episode_bytes') + get(counter)
  -- If only queued tasks fill Redis, admitting them is what frees memory.
  return reaches(bytes, room()) or (bytes > 0 and call('HEXISTS', K.meta, 'full:memory') == 1)
end
