"""Weight updates, from the trainer's model to the engines.

`publisher` runs in the trainer: it reads a model or a checkpoint (`sources`), checks it (`checks`), sends it
(`transports`) and announces a version. `rollstream.scheduler.weight_sync` then has each engine's `loader` swap it in.
"""
