--runs without the run
-- Replays archived journal records into the ledger, counting them as the scripts that first wrote them did.
-- Several processes may share the work: a range of records is applied only if it starts at the current position.
-- The last `args.leftovers` keys are what Redis still had of the run, and are deleted first.
if get('restoring') ~= 1 or get('position') ~= args.after then return end
--include recovery/losses
--include recovery/rewind
for i = #KEYS - args.leftovers + 1, #KEYS do call('DEL', KEYS[i]) end

local replay = {}

function replay.submitted(record)
  local batch = new_batch(record.batch, record, batch_of(record.batch))
  batch.position = record.position
  touched[record.batch] = batch
  set('seq', math.max(get('seq'), record.first_seq + record.size - 1))
end

function replay.outcome(record)
  local batch = count(record.batch, record.outcome, 1)
  batch.last_position = record.position
  count_for_step(record)
  if record.summary then tally(batch, record.seq, record.outcome, record.summary) end
  if record.offset then set('offset', record.offset) end
  set('seq', math.max(get('seq'), record.seq))
end

function replay.retried(record) count(record.batch, 'dead', -1) end

replay.lost, replay.rewound = count_loss, count_rewind

function replay.closed(record)
  local batch = batch_of(record.batch)
  batch.closed = record.reason
  if batch.kind == 'train' then add('closed_batches', 1) end
end

function replay.sealed(record)
  set('sealed', record.step)
  if record.batch then call('LPOP', K.batch_order) end
  take_step_counts(record)
end

-- Every publication comes back. The scheduler gives the engines the newest, and prunes the others once more.
function replay.published(record)
  add_version(record, 'loaded')
  set('version', record.version)
  set('awaited_version', 0)
  call('HSET', K.publications, text(record.version), encode(record))
end

function replay.refused(record)
  local version = load(K.versions, text(record.version))
  version.state, version.error = 'refused', record.reason
  call('HSET', K.versions, text(record.version), encode(version))
end

for _, record in ipairs(args.records) do
  if replay[record.type] then replay[record.type](record) end
  set('position', record.position)
end
for id, batch in pairs(touched) do call('HSET', K.batches, id, encode(batch)) end
