--include log/steps
-- Says that no more training tasks will come, so that the last step may be short; or takes that back.
set('ended', args.ended and 1 or 0)
seal_ready()
