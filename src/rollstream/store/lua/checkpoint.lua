-- Replaces a checkpoint whole.
local key = ({
  explorer = K.checkpoint_explorer, trainer = K.checkpoint_trainer, stage = K.checkpoint_stage,
  server = K.checkpoint_server, config = K.checkpoint_config,
})[args.name]
call('DEL', key)
for field, value in pairs(args.fields) do call('HSET', key, field, value) end
