--include log/steps
-- The last step whose groups may be admitted now (nil for any), and what holds back the next.
local function admission_limit()
  local limit, held
  if reach then limit, held = get('weights_step') + reach, 'staleness' end
  if call('HEXISTS', K.meta, 'full:disk') == 1 then return 0, 'archive' end
  -- Where only queued tasks fill Redis, it is their admission that makes room.
  local out_of_memory = get('bytes') > 0 and call('HEXISTS', K.meta, 'full:memory') == 1
  if out_of_memory or get('bytes') >= pacing.max_bytes then
    -- The step that the trainer awaits is never held, unless it is the archive that lags.
    local awaited = get('unarchived_bytes') < pacing.max_bytes and math.max(get('acked') + 1, get('awaited')) or 0
    if not limit or awaited < limit then limit, held = awaited, awaited > 0 and 'backpressure' or 'archive' end
  end
  return limit, held
end

-- The step that the next training task would be admitted for, given its batch's number.
local function next_step(batch_number)
  if not per_step then return batch_number end
  local placed = call('ZCARD', K.unsealed) + call('ZCARD', K.inflight)
  return get('sealed') + math.floor(placed / per_step) + 1
end
