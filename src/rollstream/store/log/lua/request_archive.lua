-- Asks the archiver to write all that the journal holds now, and returns that position.
local position = get('position')
if get('archive_wanted') < position then
  set('archive_wanted', position)
  call('XADD', K.archive_requests, 'MAXLEN', 1, '*', 'position', text(position))
end
return position
