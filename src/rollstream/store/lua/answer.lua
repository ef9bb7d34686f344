-- Stores the runners' answers to the oldest unanswered call, and trims both streams to the latest `args.kept`.
if deposed() then return {'deposed'} end
if get('answered') + 1 == args.number then
  set('answered', args.number)
  call('XADD', K.answers, entry_id(args.number), 'answers', ARGV[2])
  local oldest = entry_id(math.max(args.number - args.kept, 0) + 1)
  call('XTRIM', K.calls, 'MINID', oldest)
  call('XTRIM', K.answers, 'MINID', oldest)
end
return {'ok'}
