--runs without the run
-- Records which resources are exhausted. `args.disk` and `args.memory` are each a message for people, or absent.
if get('format') == 0 then return end
for _, what in ipairs({'disk', 'memory'}) do
  if args[what] then call('HSET', K.meta, 'full:' .. what, args[what]) else call('HDEL', K.meta, 'full:' .. what) end
end
tell_scheduler({})
