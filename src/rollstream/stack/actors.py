"""Builds the runner or the engine host that goes inside an actor."""

from rollstream.cluster.actors import Supervised
from rollstream.cluster.handles import Directory
from rollstream.cluster.ids import ActorId
from rollstream.config import Config


def build(config: Config, actor_id: ActorId, directory: Directory, has_gpu: bool = False) -> Supervised:
    """Build the runner or the engine host that `actor_id` names."""
    # These are imported late, since libraries read HOME and the user's variables, which the actor sets first.
    if actor_id.replica.role == "runner":
        from rollstream.runners.runner import Runner

        return Runner(actor_id, config, directory)
    from rollstream.engines.host import EngineHost

    return EngineHost(config, actor_id.replica.model, has_gpu)
