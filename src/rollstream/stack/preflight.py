"""Finds what is wrong with a run's inputs before any process is started for it."""

from rollstream.config import Config
from rollstream.engines.kinds import check_engine
from rollstream.pipeline.chain import Chain
from rollstream.producers.feeder import check_tasks
from rollstream.rewards.grader import Graders
from rollstream.runners import luggage
from rollstream.stack.ray_node import reach
from rollstream.workflows.program import Program


def preflight(config: Config, *, listening: bool = False) -> None:
    check_tasks(config)
    if config.gateway:
        from rollstream.gateway.service import key_for

        key_for(config.gateway)
    luggage.variables(config)
    if config.ray not in ("local", "auto"):
        reach(config.ray)
    # On another cluster, the user's code may need packages that only its nodes have. Runners check it there.
    if config.ray == "local":
        Program(config)
        Graders(config, ("pipeline", "scorer") if config.scorers.count else ("pipeline",))
        Chain(config)
    if config.ray == "local" and not listening:
        for engine in config.engines.values():
            check_engine(engine)
