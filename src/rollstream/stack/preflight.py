"""Finds what is wrong with a run's inputs before any process is started for it."""

from rollstream.check.quick import check_tasks, check_templates
from rollstream.cluster.ray import code_bundle
from rollstream.config import Config
from rollstream.engines.registry import check_engine
from rollstream.episodes.grader import Graders
from rollstream.pipeline.operators.chain import Chain
from rollstream.producers.feeder import check_selectors
from rollstream.runners.executor import Executor
from rollstream.stack.ray.node import probe


def preflight(config: Config, *, listening: bool = False) -> None:
    """Check the tasks, the user's code, the engines and the templates. `listening` says that other hosts may join."""
    check_selectors(config)
    check_tasks(config)
    if config.gateway:
        from rollstream.gateway.service import api_key_for

        api_key_for(config.gateway)
    code_bundle.variables(config)
    if config.ray not in ("local", "auto"):
        probe(config.ray)
    # On another cluster, the user's code may need packages that only its nodes have. Runners check it there.
    if config.ray == "local":
        Executor(config)
        Graders(config, ("pipeline", "scorer") if config.scorers.count else ("pipeline",))
        Chain(config)
    if config.ray == "local" and not listening:
        for engine in config.engines.values():
            check_engine(engine, config.base)
    check_templates(config)
