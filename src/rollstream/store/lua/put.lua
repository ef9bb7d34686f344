-- Sets and deletes fields of one of the plain hashes. The payloads are the values.
-- If `args.epoch` is given, only the leading scheduler may write. `args.wake` wakes it.
if args.epoch and deposed() then return {'deposed'} end
local key = ({actors = K.actors, processes = K.processes, notes = K.notes})[args.hash]
for i, field in ipairs(args.set) do call('HSET', key, field, ARGV[i + 1]) end
for _, field in ipairs(args.delete) do call('HDEL', key, field) end
if args.wake then tell_scheduler({}) end
return {'ok'}
