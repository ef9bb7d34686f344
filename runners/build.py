"""What goes inside an actor."""

from rollstream.cluster.actors import Directory, Supervised
from rollstream.config import Config
from rollstream.engines.host import EngineHost
from rollstream.runners.runner import Runner


def build(config: Config, name: str, model: str | None, directory: Directory, has_gpu: bool = False) -> Supervised:
    """The engine of `model`, or with None a runner."""
    return Runner(name, config, directory) if model is None else EngineHost(config.engines[model], has_gpu)
