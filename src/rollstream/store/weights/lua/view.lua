-- Returns a consistent snapshot of the publications that are kept, each with its version's record. Writes nothing.
local kept = {}
for _, number in ipairs(call('HKEYS', K.publications)) do
  kept[#kept + 1] = {call('HGET', K.publications, number), call('HGET', K.versions, number)}
end
local last_change = call('XREVRANGE', K.weights_news, '+', '-', 'COUNT', 1)[1]
return {
  kept, call('HGET', K.weights, 'serving'), last_change and last_change[1] or '0-0', get('sealed'), get('weights_step'),
  call('EXISTS', K.publishing),
}
