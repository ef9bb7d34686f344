--include log/journal
--include weights/versions
-- Gives the next version number to a publication whose files are complete, and returns that number.
local record, latest = args.publication, get('version')
-- A repeat after a lost reply is recognised by its name, which can only be among the last few versions.
for number = latest, math.max(latest - 63, 1), -1 do
  local version = load(K.versions, text(number))
  if version and version.name == record.name then return number end
end

record.version = add('version', 1)
journal('published', record)
call('HSET', K.publications, text(record.version), encode(record))
add_version(record, 'loading')
-- Older weights hold admission back at once. Newer ones let it go on only when they are loaded.
set('weights_step', math.min(get('weights_step'), record.step))
wake_waiters()
return record.version
