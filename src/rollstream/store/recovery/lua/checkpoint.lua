--include recovery/checkpoints
checkpoint(args.name, args.fields)
