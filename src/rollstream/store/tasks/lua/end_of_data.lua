--include log/steps
-- Sets or clears the flag that no more training tasks will come, which lets the last step be short.
set('ended', args.ended and 1 or 0)
seal_ready()
