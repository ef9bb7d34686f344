"""Weight updates, from the trainer's model to the engines.

`publisher` runs in the trainer: it writes a model, a checkpoint or an adapter (`sources`) in the `layout` that the
engines take, or as a `delta` against its `snapshot`, sends it (`transports`) and announces a version.
`rollstream.scheduler.weight_sync` then has each engine's `loader` get it (`fetching`) and swap it in.
"""
