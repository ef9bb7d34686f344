-- Heads every script. ARGV[1] is the script's MessagePack arguments; any further ones are payloads.
local args = cmsgpack.unpack(ARGV[1])
local call, encode, decode = redis.call, cmsgpack.pack, cmsgpack.unpack

-- Lua would print a large number with an exponent.
local function text(number) return string.format('%d', number) end
local function entry_id(number) return text(number) .. '-0' end

local function get(name) return tonumber(call('HGET', K.meta, name)) or 0 end
local function set(name, number) call('HSET', K.meta, name, text(number)) end
local function add(name, number) return call('HINCRBY', K.meta, name, text(number)) end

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
