-- Refuses the script while Redis lacks the run, so that nothing is written between a wipe and the restore.
if call('HEXISTS', K.meta, 'format') == 0 then
  return redis.error_reply("NORUN Redis has lost the run's data; its pipeline restores it from the run's folder")
end
