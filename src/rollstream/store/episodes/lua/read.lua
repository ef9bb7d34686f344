--include tasks/leases
-- Returns a page of a sample's journal to the holder of its lease: about `args.bytes` of the pieces after `args.after`.
local task, slice = check_sample(args)
if not task then return {'fenced'} end
local name = journal_name(args.seq, args.sample)
local head = load(K.episodes, name) or {episode = 0, batches = 0, pieces = 0}
local pieces, bytes = {}, 0
while args.after + #pieces < head.pieces and bytes < args.bytes do
  pieces[#pieces + 1] = call('HGET', K.episodes, name .. ':' .. (args.after + #pieces + 1))
  bytes = bytes + #pieces[#pieces]
end
return {'ok', slice.origin or slice.token, head.episode, head.batches, head.pieces, pieces}
