-- Marks a publication as on its way for `args.ms`, with its `args.phase`.
call('SET', K.publishing, args.phase, 'PX', args.ms)
