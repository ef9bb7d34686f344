--runs without the run
--include blobs/blobs
-- Deletes those of the blobs `args.ids` that are still unowned and expired. The last keys are theirs.
if get('format') == 0 then return end
for i, id in ipairs(args.ids) do
  local expires = call('ZSCORE', K.unowned_blobs, id)
  if expires and tonumber(expires) <= now then
    -- UNLINK frees a large blob's memory in another thread.
    call('UNLINK', KEYS[#KEYS - #args.ids + i])
    call('ZREM', K.unowned_blobs, id)
    count_blob(id, -(tonumber(call('HGET', K.blobs, id)) or 0))
  end
end
tell_scheduler({})
