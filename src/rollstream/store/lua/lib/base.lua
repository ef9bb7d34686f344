-- The prelude of every script. ARGV[1] holds the script's arguments as MessagePack, and any further ones are payloads.
local args = cmsgpack.unpack(ARGV[1])
local call, encode, decode = redis.call, cmsgpack.pack, cmsgpack.unpack

-- Formats an integer in full, where Lua would print a large one with an exponent.
local function text(number) return string.format('%d', number) end
local function entry_id(number) return text(number) .. '-0' end

-- The counters in `meta` are read once and written once, however many tasks a script moves.
local counters, changed = {}, {}
local function get(name)
  if not counters[name] then counters[name] = tonumber(call('HGET', K.meta, name)) or 0 end
  return counters[name]
end
local function set(name, number) counters[name], changed[name] = number, true end
local function add(name, number)
  set(name, get(name) + number)
  return counters[name]
end

-- Runs the script's body, then writes the counters back. It writes them after an error too: Redis undoes nothing, so
-- the counters must match what the script has written so far.
local function run(script)
  local ok, reply = pcall(script)
  for name in pairs(changed) do call('HSET', K.meta, name, string.format('%.17g', counters[name])) end
  if not ok then error(reply, 0) end
  return reply
end

-- Returns the decoded record in a hash field, or nil.
local function load(key, field)
  local packed = call('HGET', key, field)
  return packed and decode(packed) or nil
end

-- Returns the fields of a stream entry as a table.
local function fields_of(entry)
  local fields = {}
  for i = 1, #entry[2], 2 do fields[entry[2][i]] = entry[2][i + 1] end
  return fields
end

local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6

-- Returns whether the calling scheduler has been replaced by one with another epoch.
local function deposed() return get('epoch') ~= args.epoch end

-- Wakes the scheduler, and passes it a list of `Change` records, which may be empty.
local function tell_scheduler(changes) call('XADD', K.events, '*', 'changes', encode(changes)) end
