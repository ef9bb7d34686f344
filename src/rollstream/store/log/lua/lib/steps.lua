--include log/journal
--include log/step_counts
-- Forms steps out of delivered groups. Sealing a step fixes its groups for good.
-- `inflight` holds the admitted training tasks that have no outcome, scored by their place in the order of admission.
-- `unsealed` holds the delivered groups that belong to no step yet, as "offset:bytes:layout". Steps take the lowest
-- scores.
local pacing = load(K.meta, 'pacing')
local per_step = pacing.groups_per_step
-- The most steps by which a group's step may be ahead of the weights that generated it.
local max_lag = pacing.max_staleness and pacing.max_staleness + pacing.sync_every
-- Whether steps take groups in the order of admission, and so wait for stragglers.
local in_order = per_step and max_lag and pacing.stragglers == 'wait'

-- Returns the latest step that a task finishing now would join, and its score in `unsealed`.
local function target_step(task, batch)
  local sealed = get('sealed')
  if not per_step then
    local step = math.max(batch.number, sealed + 1)
    return step, step
  elseif in_order then
    local before = '(' .. text(task.place)
    local ahead = call('ZCOUNT', K.unsealed, '-inf', before) + call('ZCOUNT', K.inflight, '-inf', before)
    return sealed + math.floor(ahead / per_step) + 1, task.place
  end
  return sealed + math.floor(call('ZCARD', K.unsealed) / per_step) + 1, get('offset') + 1
end

-- Seals the first `count` unsealed groups as the next step.
local function seal(count, batch_id)
  local record = {step = add('sealed', 1), offsets = {}, layouts = {}, size = 0, batch = batch_id}
  local members = count > 0 and call('ZPOPMIN', K.unsealed, count) or {}
  for i = 1, #members, 2 do
    local offset, size, layout = string.match(members[i], '^(%d+):(%d+):?(.*)')
    record.layouts[#record.layouts + 1] = layout ~= '' and decode(layout) or {}
    record.offsets[#record.offsets + 1], record.size = tonumber(offset), record.size + tonumber(size)
  end
  record.counts = take_step_counts(record)
  journal('sealed', record)
  call('XADD', K.steps, entry_id(record.step), 'record', encode(record))
end

-- Seals every step that is complete, and a short one at the end of the data.
local function seal_ready()
  if per_step then
    local earliest = in_order and call('ZRANGE', K.inflight, 0, 0, 'WITHSCORES')[2]
    local bound = earliest and '(' .. earliest or '+inf'
    while call('ZCOUNT', K.unsealed, '-inf', bound) >= per_step do seal(per_step) end
  else
    local id = call('LINDEX', K.batch_order, 0)
    while id and load(K.batches, id).closed do
      seal(call('ZCOUNT', K.unsealed, '-inf', get('sealed') + 1), call('LPOP', K.batch_order))
      id = call('LINDEX', K.batch_order, 0)
    end
  end
  if get('ended') == 1 and get('pending:train') == 0 and call('ZCARD', K.unsealed) > 0 then
    seal(call('ZCARD', K.unsealed))
  end
end
