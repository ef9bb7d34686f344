--include tasks/ledger
-- Closes a batch: at a user's request if `args.reason` is given, and otherwise only if its timer has run out.
-- Tasks that the pipeline already has go on. The rest are carried on, cancelled, or cut short to what has finished.
if args.epoch and deposed() then return {'deposed'} end
local batch = batch_of(args.batch)
if not batch then return {'unknown'} end
if not args.reason then
  local due = call('ZSCORE', K.timers, args.batch)
  if not due or tonumber(due) > now then return {'ok'} end
end
local reason = args.reason or (batch.enough and 'enough tasks had finished' or 'its deadline passed')
local rest = args.rest or (batch.closing or {}).rest or 'carry'
close(args.batch, reason)

local changes = {}
local function cut(lane, entry)
  local seq, task = tonumber(string.match(entry[1], '%d+')), decode(fields_of(entry).head)
  if task.batch ~= args.batch then return end
  task.lane = lane
  task = load(K.live, text(seq)) or task
  if task.scoring then return end
  local running = false
  for _, slice in ipairs(task.slices or {}) do running = running or slice.token ~= nil end
  if rest == 'cancel' then
    settle(seq, task, {outcome = 'cancelled', reason = reason})
  elseif running then
    task.closing = true
    call('HSET', K.live, text(seq), encode(task))
  else
    settle_partial(seq, task)
  end
  if task.admitted then changes[#changes + 1] = {seq = seq, closing = task.closing and rest == 'partial'} end
end

if rest ~= 'carry' then
  -- Retried tasks have later numbers, in a lane of their own or, for evals, further down the same one.
  local first, last = entry_id(batch.first_seq), entry_id(batch.first_seq + batch.size - 1)
  local ranges = batch.kind == 'eval' and {evals = '+'} or {tasks = last, retries = '+'}
  for lane, to in pairs(ranges) do
    for _, entry in ipairs(call('XRANGE', lanes[lane], first, to)) do cut(lane, entry) end
  end
end
flush_ledger()
tell_scheduler(changes)
return {'ok'}
