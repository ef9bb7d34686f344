--include blobs/blobs
-- Adds the payloads to a blob as the pieces `args.starts`. The last key is the blob's. A piece that it has already is
-- left alone, so a repeated write neither counts twice nor takes a blob from its owner.
local bytes = 0
for i, start in ipairs(args.starts) do
  bytes = bytes + call('HSETNX', KEYS[#KEYS], text(start), ARGV[i + 1]) * #ARGV[i + 1]
end
if bytes > 0 then
  call('ZADD', K.unowned_blobs, now + args.seconds, args.id)
  count_blob(args.id, bytes)
end
