--runs without the run
-- Estimates and stores `other_bytes`. The last keys are `args.jobs` of the `args.queued_jobs` scoring jobs, and then
-- `args.keys` keys of the run. A change within `args.precision` is not stored, so that an idle run writes nothing.
if get('format') == 0 then return end
local bytes, last_job = 0, #KEYS - args.keys
for i = last_job - args.jobs + 1, #KEYS do
  local weight = i <= last_job and args.queued_jobs / args.jobs or 1
  bytes = bytes + weight * (call('MEMORY', 'USAGE', KEYS[i], 'SAMPLES', args.samples) or 0)
end
if math.abs(bytes - get('other_bytes')) > args.precision then set('other_bytes', math.floor(bytes)) end
