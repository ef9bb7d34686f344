--include episodes/sessions
--include tasks/tasks
-- Gives the oldest offer of a queue to an agent, under `id`. An id that is known gets the seat that it had.
local seat, ending = find(args.id)
if not seat and ending ~= 'unknown' then return {ending} end
while not seat do
  local offer = call('ZRANGE', K.outside_offers, '[' .. args.queue .. ':', '(' .. args.queue .. ';', 'BYLEX', 'LIMIT', 0, 1)[1]
  if not offer then return {'none'} end
  local offered = load(K.outside, string.sub(offer, #args.queue + 2))
  if wanted(offered) then
    seat = offered
    seat.state, seat.id = 'open', args.id
    save(seat)
    call('ZREM', K.outside_offers, offer)
    call('HSET', K.outside_ids, args.id, encode({seat = seat.name}))
    add('outside:opened', 1)
    announce(seat.name)
  else
    vacate(offered, 'cancelled')
  end
end
local task = wanted(seat)
return {'ok', seat.sample, task.batch, submitted_task(task.lane, seat.seq).task}
