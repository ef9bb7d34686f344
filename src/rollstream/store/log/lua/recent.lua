--runs without the run
-- Returns the latest `args.count` outcomes in the journal, newest first and without their tracebacks. Writes nothing.
-- A dead task's entry holds the whole task, so the search goes in small pages and has a budget of bytes.
local PAGE, MAX_PAGES, MAX_BYTES = 16, 32, 4 * 1024 * 1024

local found, last, bytes = {}, '+', 0
for _ = 1, MAX_PAGES do
  local entries = call('XREVRANGE', K.journal, last, '-', 'COUNT', PAGE)
  for _, entry in ipairs(entries) do
    local fields = fields_of(entry)
    local record = decode(fields.record)
    bytes, last = bytes + #fields.record + #(fields.task or ''), '(' .. entry[1]
    if record.type == 'outcome' and #found < args.count then
      record.traceback = nil
      found[#found + 1] = encode(record)
    end
  end
  if #entries < PAGE or #found == args.count or bytes > MAX_BYTES then break end
end
return found
