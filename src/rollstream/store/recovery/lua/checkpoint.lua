--include recovery/checkpoints
-- Saves one checkpoint.
checkpoint(args.name, args.fields)
