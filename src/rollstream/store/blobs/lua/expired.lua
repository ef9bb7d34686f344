--runs without the run
-- Returns the ids of up to `args.count` unowned blobs that have expired by Redis's clock. Writes nothing.
if get('format') == 0 then return {} end
return call('ZRANGE', K.unowned_blobs, '-inf', now, 'BYSCORE', 'LIMIT', 0, args.count)
