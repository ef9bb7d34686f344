--include blobs/blobs

-- Gives up the blobs of the groups numbered from `first` to `last`, in `experience_blobs` or `aside_blobs`.
local function release_range(key, first, last)
  local references = call('ZRANGE', key, first, last, 'BYSCORE')
  if #references > 0 then call('ZREMRANGEBYSCORE', key, first, last) end
  release_blobs(references)
end

-- Deletes the groups and steps that Redis no longer needs: those that are archived and, if the run has a trainer,
-- acknowledged.
local function release()
  -- Until a rewind is archived, `archived_step` is of the steps that it has superseded.
  if get('archived') < get('rewound') then return end
  local trained = load(K.meta, 'pacing').trainer
  local through = trained and math.min(get('acked'), get('archived_step')) or get('archived_step')
  if trained then
    local any_blobs = call('EXISTS', K.experience_blobs) == 1
    for _, entry in ipairs(call('XRANGE', K.steps, '-', entry_id(through))) do
      local step = decode(entry[2][2])
      for _, offset in ipairs(step.offsets) do
        call('XDEL', K.experiences, entry_id(offset))
        if any_blobs then release_range(K.experience_blobs, offset, offset) end
      end
      add('bytes', -step.size)
    end
    -- Groups that were deleted while the run had no trainer have been subtracted once already.
    set('bytes', math.max(get('bytes'), get('unarchived_bytes')))
  else
    call('XTRIM', K.experiences, 'MINID', entry_id(get('archived_offset') + 1))
    release_range(K.experience_blobs, 0, get('archived_offset'))
    set('bytes', get('unarchived_bytes'))
  end
  call('XTRIM', K.steps, 'MINID', entry_id(through + 1))
end
