--include tasks/ledger
--include weights/versions
-- Counts a `Rewound` record, for the script that writes it and for a restore.

local function reopen(id, batch)
  if batch.closed then add('closed_batches', -1) end
  batch.closed, batch.enough = nil, nil
  if batch.pending == batch.size then batch.metrics = nil end
  local deadline = (batch.closing or {}).deadline
  if deadline then call('ZADD', K.timers, now + deadline, id) end
end

-- Takes a batch's pending tasks out of the ledger for good. Its id is then free to be submitted anew.
local function withdraw(id, batch, kept, reason)
  count_lost(batch, -(batch.lost or 0))
  add('submitted', -batch.pending)
  add('pending:' .. batch.kind, -batch.pending)
  batch.size, batch.pending, batch.lost = batch.size - batch.pending, 0, nil
  batch.kept = kept
  if not batch.closed and batch.kind == 'train' then add('closed_batches', 1) end
  batch.closed, batch.withdrawn = batch.closed or reason, true
  call('ZREM', K.timers, id)
  call('HDEL', K.finished, id)
  call('HDEL', K.missing, id)
end

-- Returns the first version that may generate after the rewind, or 0 if the engines have such weights already.
local function first_usable_version(is_fork)
  for number = get('version'), 1, -1 do
    local version = load(K.versions, text(number))
    if version and version.state ~= 'refused' then
      if not is_fork and not version.abandoned then return version.state == 'loading' and number or 0 end
      -- A fork's engines start with the model's initial weights, which are right only if every version is abandoned.
      if not is_fork or not version.abandoned then return get('version') + 1 end
    end
  end
  return 0
end

local function count_rewind(record)
  for _, change in ipairs(record.batches or {}) do
    local batch = batch_of(change.batch)
    for outcome, difference in pairs(change.outcomes or {}) do count(change.batch, outcome, difference) end
    if change.withdrawn then
      withdraw(change.batch, batch, change.kept, 'the run went back to step ' .. text(record.step))
      if batch.kind == 'train' then set('ended', 0) end
    elseif change.requeued then
      reopen(change.batch, batch)
    end
  end
  for name, difference in pairs(record.totals or {}) do add(name, difference) end

  local order = record.order or {}
  call('DEL', K.unsealed, K.step_counts, K.batch_order)
  for index, id in ipairs(order) do
    batch_of(id).number = record.step + index
    call('RPUSH', K.batch_order, id)
  end
  set('train_batches', record.step + #order)
  set('sealed', record.step)
  set('rewound', record.position)
  set('rewound_step', record.step)
  set('rewound_offset', get('offset'))

  abandon_after(record.step)
  if record.parent then
    call('DEL', K.publications)
    set('awaited_version', 0)
  end
  set('awaited_version', math.max(get('awaited_version'), first_usable_version(record.parent)))
end
