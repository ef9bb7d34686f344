--include blobs/blobs
-- Has a blob expire in `args.seconds`, or else at once, unless it has an owner.
local changed = call('ZADD', K.unowned_blobs, 'XX', 'CH', args.seconds and now + args.seconds or 0, args.id)
if changed == 1 and not args.seconds then request_collection() end
