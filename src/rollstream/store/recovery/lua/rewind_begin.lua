--include tasks/tasks
-- Brings the run to rest for a rewind: pauses admission for `args.seconds`, and queues every admitted task again.
-- The pause ends by itself, so a trainer that dies here holds nothing up.
if get('rewound') ~= args.rewound then return end -- Another rank has done the rewind.
set('rewinding_until', math.ceil(now + args.seconds))
local seqs, changes = call('HKEYS', K.live), {}
table.sort(seqs, function(a, b) return tonumber(a) < tonumber(b) end)
for _, name in ipairs(seqs) do
  local seq, task = tonumber(name), load(K.live, name)
  local entry = submitted_task(task.lane, seq)
  local head = decode(entry.head)
  head.bytes, head.blobs = nil, nil
  requeue(head, entry.task)
  remove_task(seq, task)
  changes[#changes + 1] = {seq = seq}
end
tell_scheduler(changes)
