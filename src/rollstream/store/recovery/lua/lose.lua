--include recovery/losses
-- Journals the `Lost` records of a repair. Nothing else writes meanwhile, so a journal past `args.after` has them.
if get('position') ~= args.after then return end
local unsealed = {}
for _, member in ipairs(call('ZRANGE', K.unsealed, 0, -1)) do unsealed[tonumber(string.match(member, '%d+'))] = member end
for _, record in ipairs(args.records) do
  journal('lost', record)
  count_loss(record)
  if unsealed[record.offset or 0] then call('ZREM', K.unsealed, unsealed[record.offset]) end
  if record.again then
    mark_missing(record.batch, {record.task_id})
    set('ended', 0)
  end
end
flush_ledger()
