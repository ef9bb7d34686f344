-- Opens the run and returns its id. Given `args.pacing`, it stores those settings, and creates the run if it is new.
--runs without the run
if get('restoring') == 1 then return redis.error_reply('NORUN the run is being restored from its folder') end
local format = get('format')
if format > args.format then return {'newer', format} end
if format == 0 then
  if not args.pacing then return {'unknown'} end
  call('HSET', K.meta, 'format', args.format, 'id', args.id, 'created', text(now))
  call('XGROUP', 'CREATE', K.results, 'pipeline', '0', 'MKSTREAM')
end
if args.pacing then
  local old = load(K.meta, 'pacing')
  if old and get('seq') > 0 and (old.groups_per_step == nil) ~= (args.pacing.groups_per_step == nil) then
    return {'other_steps'}
  end
  -- Each format so far reads the earlier ones as they are, so an upgrade only keeps older releases out.
  call('HSET', K.meta, 'pacing', encode(args.pacing), 'format', args.format)
end
return {'ok', call('HGET', K.meta, 'id')}
