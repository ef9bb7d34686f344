-- The journals of running samples, whose invariants are in `journals.py`. A journal is a head record and its pieces.
-- A task's record has `journalled` once any of its samples has one, so that the others cost nothing here.
local function journal_name(seq, sample) return text(seq) .. ':' .. sample end

-- Deletes the pieces of a journal. Its head is left to the caller.
local function drop_pieces(name, head)
  for first = 1, head.pieces, 1000 do
    local fields = {}
    for piece = first, math.min(first + 999, head.pieces) do fields[#fields + 1] = name .. ':' .. piece end
    call('HDEL', K.episodes, unpack(fields))
  end
  add('episode_bytes', -head.bytes)
  head.pieces, head.bytes = 0, 0
end

-- Ends an episode: deletes its journal if it has one, and makes any clean-up of it due.
local function end_episode(name)
  local head = load(K.episodes, name)
  if not head then return end
  drop_pieces(name, head)
  call('HDEL', K.episodes, name)
  if head.cleanup then call('HSET', K.cleanups, head.cleanup, head.runner) end
end

-- Ends all the episodes of a task that will generate no more.
local function end_episodes(seq, task)
  for sample = 0, task.journalled and task.n - 1 or -1 do
    end_episode(journal_name(seq, sample))
    call('ZREM', K.episode_steps, journal_name(seq, sample))
  end
  task.journalled = nil
end
