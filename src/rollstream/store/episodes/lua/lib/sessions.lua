-- Samples that an outside agent plays. A seat is one sample of one admitted task, and outlasts the leases on it:
-- `offered`, then `open` under the id that its agent knows it by, then `finished` with the agent's verdict.
-- `outside_ids` leads from an id to its seat, and for a while after the end says how it ended.

-- A hint to look again. Those who wait also look now and then by themselves, so old hints can go.
local function announce(topic) call('XADD', K.outside_news, 'MAXLEN', '~', 4096, '*', 'topic', topic) end

local function save(seat) call('HSET', K.outside, seat.name, encode(seat)) end
local function offer_of(seat) return seat.queue .. ':' .. seat.name end
local function part(seat, kind, number) return seat.name .. ':' .. kind .. ':' .. text(number) end
local function keyed(seat, key) return seat.name .. ':keyed:' .. key end

-- The task and the slice, while the seat's sample is still wanted.
local function wanted(seat)
  local task = load(K.live, text(seat.seq))
  local slice = task and task.slices and task.slices[seat.index + 1]
  for _, sample in ipairs(slice and slice.todo or {}) do
    if sample == seat.sample then return task, slice end
  end
end

-- Removes a seat with all its calls. `ending` is what its agent is told, unless it had finished.
local function vacate(seat, ending)
  if seat.state == 'open' then add('outside:' .. ending, 1) end
  call('HDEL', K.outside, seat.name)
  call('ZREM', K.outside_offers, offer_of(seat))
  for number = 1, seat.calls do
    local keys = load(K.outside_calls, part(seat, 'key', number))
    call('HDEL', K.outside_calls, keyed(seat, keys[1]), keyed(seat, keys[2]))
    for _, kind in ipairs({'key', 'request', 'answer', 'turn'}) do
      call('HDEL', K.outside_calls, part(seat, kind, number))
    end
  end
  if seat.id then
    call('HSET', K.outside_ids, seat.id, encode({ending = seat.verdict and 'finished' or ending, verdict = seat.digest}))
    call('ZADD', K.outside_ended, now, seat.id)
    announce(seat.id)
  end
end

-- The seat of an id. Or nil, why there is none, and the digest of its verdict if it had one.
local function find(id)
  local entry = load(K.outside_ids, id)
  if not entry then return nil, 'unknown' end
  if entry.ending then return nil, entry.ending, entry.verdict end
  local seat = load(K.outside, entry.seat)
  if wanted(seat) then return seat end
  vacate(seat, 'cancelled')
  return nil, seat.verdict and 'finished' or 'cancelled', seat.digest
end

-- The fence, for the runner's side: the slice, while this lease holds it.
local function held(lease)
  local _, slice = wanted(lease)
  if slice and slice.token == lease.token then return slice end
end
