-- Heads every script. ARGV[1] is the script's MessagePack arguments; any further ones are payloads.
local args = cmsgpack.unpack(ARGV[1])
local call, encode, decode = redis.call, cmsgpack.pack, cmsgpack.unpack

-- Lua would print a large number with an exponent.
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

-- Runs the script proper. Redis undoes nothing after an error, so the counters must then match what was written.
local function run(script)
  local ok, reply = pcall(script)
  for name in pairs(changed) do call('HSET', K.meta, name, string.format('%.17g', counters[name])) end
  if not ok then error(reply, 0) end
  return reply
end

local function load(key, field)
  local packed = call('HGET', key, field)
  return packed and decode(packed) or nil
end

local function fields_of(entry)
  local fields = {}
  for i = 1, #entry[2], 2 do fields[entry[2][i]] = entry[2][i + 1] end
  return fields
end

local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6

local function deposed() return get('epoch') ~= args.epoch end

-- Wakes the scheduler, with any news of tasks.
local function tell_scheduler(changes) call('XADD', K.events, '*', 'changes', encode(changes)) end
