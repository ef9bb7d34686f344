-- Appends a record to the journal and returns its position. Further arguments are extra fields of its stream entry.
local function journal(type, record, ...)
  record.type, record.position, record.time = type, add('position', 1), now
  call('XADD', K.journal, entry_id(record.position), 'record', encode(record), ...)
  return record.position
end
