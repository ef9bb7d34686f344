"""Builds the runner or the engine host that goes inside an actor."""

from rollstream.cluster.actors import Directory, Supervised
from rollstream.config import Config


def build(config: Config, name: str, model: str | None, directory: Directory, has_gpu: bool = False) -> Supervised:
    """Build the engine host of `model`, or with None a runner."""
    # These are imported late, since libraries read HOME and the user's variables, which the actor sets first.
    from rollstream.engines.host import EngineHost
    from rollstream.runners.runner import Runner

    return Runner(name, config, directory) if model is None else EngineHost(config.engines[model], has_gpu)
