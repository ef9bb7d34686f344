--runs without the run
--include log/release
-- Records that the archive has grown from position `args.after` to `args.position`, and trims Redis to match.
if get('format') == 0 or get('archived') ~= args.after then return end
-- Nothing is trimmed if Redis has rolled back, so that the file belongs to another history.
local last = call('XRANGE', K.journal, entry_id(args.position), entry_id(args.position))[1]
if not last or decode(fields_of(last).record).time ~= args.time then return end
set('archived', args.position)
set('archived_offset', args.offset)
set('archived_step', args.step)
add('unarchived_bytes', -args.bytes)
add('bytes', -args.aside_bytes)
call('XTRIM', K.asides, 'MINID', entry_id(args.position + 1))
release_range(K.aside_blobs, 0, args.position)
-- A tail of the journal stays for processes that follow it and cannot see the run's folder.
call('XTRIM', K.journal, 'MINID', entry_id(math.max(args.position - args.journal_tail, 0) + 1))
release()
tell_scheduler({})
