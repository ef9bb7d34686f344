--include episodes/sessions
--include tasks/tasks
-- Opens a queue's oldest offered session for an agent, under `args.id`. A known id gets the session that it had.
local session, ending = find_session(args.id)
if not session and ending ~= 'unknown' then return {ending} end
while not session do
  local offer = call(
    'ZRANGE', K.outside_offers, '[' .. args.queue .. ':', '(' .. args.queue .. ';', 'BYLEX', 'LIMIT', 0, 1
  )[1]
  if not offer then return {'none'} end
  local offered = load(K.outside, string.sub(offer, #args.queue + 2))
  if pending_slice(offered) then
    session = offered
    session.state, session.id = 'open', args.id
    save_session(session)
    call('ZREM', K.outside_offers, offer)
    call('HSET', K.outside_ids, args.id, encode({seat = session.name}))
    add('outside:opened', 1)
    notify(session.name)
  else
    remove_session(offered, 'cancelled')
  end
end
local task = pending_slice(session)
return {'ok', session.sample, task.batch, submitted_task(task.lane, session.seq).task}
