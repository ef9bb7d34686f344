"""Finds what is wrong with a run's inputs before any process is started for it."""

import logging

from rollstream.check.quick import check_tasks, check_templates
from rollstream.cluster.devices import check_cluster, offered_devices
from rollstream.cluster.ray import code_bundle
from rollstream.cluster.ray.placement import engine_need
from rollstream.config import Config
from rollstream.engines.registry import check_engine
from rollstream.errors import InputError
from rollstream.pipeline.operators.chain import Chain
from rollstream.producers.feeder import check_selectors
from rollstream.runners.executor import Executor
from rollstream.stack.ray.node import probe
from rollstream.util.gpus import installed_gpus, visible_gpus

log = logging.getLogger(__name__)


def preflight(config: Config, *, listening: bool = False) -> None:
    """Check the tasks, the user's code, the engines and the templates. `listening` says that other hosts may join."""
    check_selectors(config)
    check_cluster(config)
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
        _check_devices(config)
        for engine in config.engines.values():
            check_engine(engine, config.base)
    check_templates(config)


def warn_if_no_gpu_is_left(config: Config) -> None:
    """Warn if the engines of a run on one machine take all its GPUs for good, though the run has a trainer."""
    if config.ray != "local" or not config.training or config.engine.colocate or not (needed := _gpus_needed(config)):
        return
    offered = (visible_gpus() or []) if config.engine.devices is None else config.engine.devices
    if needed == len(offered) == len(installed_gpus()):
        log.warning(
            "the engines take every GPU of this machine and never free them, so a trainer on one may run out of "
            "memory. Take turns with engine.colocate, or leave the trainer a GPU or a fraction of one: see docs/gpus.md"
        )


def _check_devices(config: Config) -> None:
    devices = offered_devices(config.engine.devices, is_only_node=True)
    if devices is not None and (needed := _gpus_needed(config)) > len(devices):
        raise InputError(f"the engines of all models need {needed:g} GPUs, and engine.devices lists {len(devices)}")


def _gpus_needed(config: Config) -> float:
    """Return how many GPUs the engines of all models take together on one machine that has some."""
    has_gpus, total = config.engine.devices != [], 0.0
    for engine in config.engines.values():
        total += engine.count * engine_need(engine, has_gpus=has_gpus, may_grow=False).resources.get("GPU", 0)
    return round(total, 4)
