-- Agent sessions. A session is one sample of one admitted task, played by an agent through the gateway. It outlasts the
-- leases on its slice. Its state is `offered`, then `open` under the sample id that its agent knows, then `finished`
-- with the agent's verdict.
-- `outside_ids` maps a sample id to its session's name, in the field `seat`. For a while after the session's end, it
-- has how the session ended instead.

-- Wakes the processes that watch a topic. They also poll now and then, so old notifications can be trimmed.
local function notify(topic) call('XADD', K.outside_news, 'MAXLEN', '~', 4096, '*', 'topic', topic) end

local function save_session(session) call('HSET', K.outside, session.name, encode(session)) end
local function offer_member(session) return session.queue .. ':' .. session.name end
local function call_field(session, kind, number) return session.name .. ':' .. kind .. ':' .. text(number) end
local function key_field(session, key) return session.name .. ':keyed:' .. key end
local function delta_field(session, number, index) return call_field(session, 'delta', number) .. ':' .. text(index) end

local function delta_count(session, number)
  return tonumber(call('HGET', K.outside_calls, call_field(session, 'deltas', number)) or 0)
end

local function remove_deltas(session, number)
  local count = delta_count(session, number)
  for index = 1, count do call('HDEL', K.outside_calls, delta_field(session, number, index)) end
  if count > 0 then call('HDEL', K.outside_calls, call_field(session, 'deltas', number)) end
end

-- Returns the session's task and slice, unless its sample has been committed or its task has ended.
local function pending_slice(session)
  local task = load(K.live, text(session.seq))
  local slice = task and task.slices and task.slices[session.index + 1]
  for _, sample in ipairs(slice and slice.todo or {}) do
    if sample == session.sample then return task, slice end
  end
end

-- Removes a session with all its calls. `ending` is what its agent is told, unless the session had finished.
local function remove_session(session, ending)
  if session.state == 'open' then add('outside:' .. ending, 1) end
  call('HDEL', K.outside, session.name)
  call('ZREM', K.outside_offers, offer_member(session))
  for number = 1, session.calls do
    local keys = load(K.outside_calls, call_field(session, 'key', number))
    call('HDEL', K.outside_calls, key_field(session, keys[1]), key_field(session, keys[2]))
    remove_deltas(session, number)
    for _, kind in ipairs({'key', 'request', 'answer', 'turn'}) do
      call('HDEL', K.outside_calls, call_field(session, kind, number))
    end
  end
  if session.id then
    call(
      'HSET', K.outside_ids, session.id,
      encode({ending = session.verdict and 'finished' or ending, verdict = session.digest})
    )
    call('ZADD', K.outside_ended, now, session.id)
    notify(session.id)
  end
end

-- Returns the session of a sample id. If there is none, it returns nil, the reason, and the digest of any verdict.
local function find_session(id)
  local entry = load(K.outside_ids, id)
  if not entry then return nil, 'unknown' end
  if entry.ending then return nil, entry.ending, entry.verdict end
  local session = load(K.outside, entry.seat)
  if pending_slice(session) then return session end
  remove_session(session, 'cancelled')
  return nil, session.verdict and 'finished' or 'cancelled', session.digest
end

-- The lease fence for a runner's scripts: returns the slice if this lease is its current one.
local function leased_slice(lease)
  local _, slice = pending_slice(lease)
  if slice and slice.token == lease.token then return slice end
end
