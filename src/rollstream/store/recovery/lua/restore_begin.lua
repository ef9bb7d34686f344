--runs without the run
-- Begins a restore by emptying `meta`, which makes other scripts refuse to run. `life` is a random token that each
-- restore replaces: if it is not the one that the caller read, another process has begun a restore, and this is a
-- no-op.
if (call('HGET', K.meta, 'life') or '') ~= args.life then return end
-- The epoch moves on, so that no scheduler from before the restore holds one that is used again.
local epoch = math.max(get('epoch') + 1, math.floor(now))
call('DEL', K.meta)
call('HSET', K.meta, 'life', args.new_life, 'id', args.id, 'pacing', encode(args.pacing), 'epoch', text(epoch))
set('restoring', 1)
