--include checkpoints
checkpoint(args.name, args.fields)
