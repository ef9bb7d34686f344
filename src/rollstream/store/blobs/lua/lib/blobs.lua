-- The scripts' side of blobs, whose invariants are in `blobs.py`. A payload is either an encoded group or a reference,
-- which is `R`, a blob's id, a colon and the blob's size. `unowned_bytes` counts the blobs that no other counter does.

-- Returns the id and the size of the blob that a payload refers to, or nothing if the payload is an encoded group.
local function blob_of(payload)
  local id, size = string.match(payload, '^R(%d+%-%x+):(%d+)$')
  if id then return id, tonumber(size) end
end

local function size_of(payload) return select(2, blob_of(payload)) or #payload end

-- The reply of a script that has changed nothing, because `any_incomplete`.
local INCOMPLETE = -1

-- Returns whether any of the script's payloads refers to a blob that lacks pieces.
local function any_incomplete()
  for i = 2, #ARGV do
    local id, size = blob_of(ARGV[i])
    if id and tonumber(call('HGET', K.blobs, id)) ~= size then return true end
  end
  return false
end

-- Takes over the blob that a payload refers to, so that it no longer expires. Returns whether it is a reference.
local function own_blob(payload)
  local id, size = blob_of(payload)
  if id and call('ZREM', K.unowned_blobs, id) == 1 then add('unowned_bytes', -size) end
  return id ~= nil
end

-- Wakes the archiver, which deletes expired blobs.
local function request_collection() call('XADD', K.archive_requests, 'MAXLEN', 1, '*', 'blobs', 1) end

-- Gives up the blobs that a list of references owns.
local function release_blobs(references)
  for _, reference in ipairs(references) do
    local id, size = blob_of(reference)
    if call('ZADD', K.unowned_blobs, 0, id) == 1 then add('unowned_bytes', size) end
  end
  if #references > 0 then request_collection() end
end

-- Changes the recorded size of a blob, and that of all the blobs of its task.
local function count_blob(id, bytes)
  local seq = string.match(id, '%d+')
  if call('HINCRBY', K.blobs, id, text(bytes)) == 0 then call('HDEL', K.blobs, id) end
  if tonumber(call('ZINCRBY', K.blob_totals, text(bytes), seq)) <= 0 then call('ZREM', K.blob_totals, seq) end
  add('unowned_bytes', bytes)
end

-- Turns the owned blob `revision.base` into the unowned and expired one that ARGV[2] refers to, which has the same size.
-- The further payloads replace its pieces `revision.starts`. The last two keys are those of the old and the new blob.
local function revise_blob(revision)
  local old, size = blob_of(revision.base)
  local new, key = blob_of(ARGV[2]), KEYS[#KEYS]
  call('RENAME', KEYS[#KEYS - 1], key)
  for i, start in ipairs(revision.starts) do call('HSET', key, text(start), ARGV[i + 2]) end
  call('HDEL', K.blobs, old)
  call('HSET', K.blobs, new, text(size))
  release_blobs({ARGV[2]})
end
