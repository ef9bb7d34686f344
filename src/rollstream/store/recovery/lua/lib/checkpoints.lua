-- Replaces all the fields of a checkpoint.
local function checkpoint(name, fields)
  local key = ({
    explorer = K.checkpoint_explorer, trainer = K.checkpoint_trainer, stage = K.checkpoint_stage,
    server = K.checkpoint_server, config = K.checkpoint_config,
  })[name]
  call('DEL', key)
  for field, value in pairs(fields) do call('HSET', key, field, value) end
end
