"""Finds what is wrong with a run's inputs before any process is started for it."""

from rollstream.check.quick import check_tasks, check_templates
from rollstream.cluster.ray import code_bundle
from rollstream.config import Config
from rollstream.engines.registry import check_engine
from rollstream.pipeline.operators.chain import Chain
from rollstream.producers.feeder import check_selectors
from rollstream.runners.executor import Executor
from rollstream.stack.ray.node import probe


def preflight(config: Config, *, listening: bool = False) -> None:
    """Check the tasks, the user's code, the engines and the templates. `listening` says that other hosts may join."""
    check_selectors(config)
    # On another cluster, the user's code may need packages that only its nodes have. Runners check it there.
    is_local = config.ray == "local"
    places = ("inline", "pipeline", "scorer") if config.scorers.count else ("inline", "pipeline")
    check_tasks(config, places if is_local else ())
    if config.gateway:
        from rollstream.gateway.service import api_key_for

        api_key_for(config.gateway)
    code_bundle.variables(config)
    if config.ray not in ("local", "auto"):
        probe(config.ray)
    if is_local:
        Executor(config)
        Chain(config)
    if is_local and not listening:
        for engine in config.engines.values():
            check_engine(engine, config.base)
    check_templates(config)
