-- Queues a call on every runner, and returns its number. A repeat is recognised by its token among the latest calls.
for _, entry in ipairs(call('XREVRANGE', K.calls, '+', '-', 'COUNT', 64)) do
  if fields_of(entry).token == args.token then return tonumber(string.match(entry[1], '%d+')) end
end
local number = add('calls', 1)
call('XADD', K.calls, entry_id(number), 'token', args.token, 'call', ARGV[2])
return number
