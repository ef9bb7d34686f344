--include blobs/blobs
--include episodes/journals
-- The task queues. A lane is one of three streams, in which a task stays under its number (`seq`) from its submission
-- to its outcome. An entry has the encoded task in `task`, and the fields that scripts need in `head`.
local lanes = {tasks = K.tasks, evals = K.evals, retries = K.retries}

-- Returns the fields of a task's entry in its lane: `head` (batch, id, kind, n, number) and `task`.
local function submitted_task(lane, seq)
  local entry = call('XRANGE', lanes[lane], entry_id(seq), entry_id(seq))[1]
  return entry and fields_of(entry)
end

-- Queues a task again under a new number, which no earlier lease names. Further arguments are fields of its entry.
local function requeue(head, payload, ...)
  local lane = head.kind == 'eval' and K.evals or K.retries
  call('XADD', lane, entry_id(add('seq', 1)), 'head', encode(head), 'task', payload, ...)
end

local function part_name(seq, index) return text(seq) .. ':' .. index end

-- Enters a payload of samples in a task's record, whose `bytes` and `blobs` say what its end must free.
local function hold(task, payload)
  task.bytes = (task.bytes or 0) + size_of(payload)
  if own_blob(payload) then
    task.blobs = task.blobs or {}
    table.insert(task.blobs, payload)
  end
end

-- Removes and returns the payloads of the samples that a task has committed so far.
local function take_parts(seq, count)
  local parts = {}
  for i = 1, count or 0 do
    parts[i] = call('HGET', K.parts, part_name(seq, i))
    call('HDEL', K.parts, part_name(seq, i))
  end
  return parts
end

-- Hands a task to the pipeline, with its stored parts and `last`, which need not be stored first.
local function assemble(seq, task, last)
  end_episodes(seq, task)
  local parts = take_parts(seq, task.parts)
  parts[#parts + 1] = last
  -- The parts are joined into one field, since a command built in Lua takes only some 8,000 arguments.
  local sizes = {}
  for i, part in ipairs(parts) do sizes[i] = #part end
  local joined = #parts == 1 and parts[1] or table.concat(parts)
  task.result = call('XADD', K.results, '*', 'seq', text(seq), 'sizes', encode(sizes), 'parts', joined)
  task.scoring, task.parts, task.slices = true, nil, nil
  add('scoring', 1)
end

-- Removes every trace of a task from the work in progress.
local function remove_task(seq, task)
  call('XDEL', lanes[task.lane], entry_id(seq))
  call('HDEL', K.live, text(seq))
  call('ZREM', K.inflight, text(seq))
  take_parts(seq, task.parts)
  end_episodes(seq, task)
  -- A retried task's samples count as a dead group's until the task is admitted.
  add(task.admitted and 'work_bytes' or 'dead_bytes', -(task.bytes or 0))
  release_blobs(task.blobs or {})
  if task.result then
    call('XACK', K.results, 'pipeline', task.result)
    call('XDEL', K.results, task.result)
    add('scoring', -1)
  end
end
