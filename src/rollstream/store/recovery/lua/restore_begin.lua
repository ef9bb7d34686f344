--runs without the run
-- Stops every other script by emptying `meta`, unless a rival has begun a restore since the caller saw `life`.
if (call('HGET', K.meta, 'life') or '') ~= args.life then return end
-- No scheduler from before may hold an epoch that comes again.
local epoch = math.max(get('epoch') + 1, math.floor(now))
call('DEL', K.meta)
call('HSET', K.meta, 'life', args.new_life, 'id', args.id, 'pacing', encode(args.pacing), 'epoch', text(epoch))
set('restoring', 1)
