"""How long each kind of process may be silent. All limits follow from `scheduler.heartbeat`."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from rollstream.config import Config
from rollstream.config.scheduling import RunnersConfig, SchedulerConfig
from rollstream.stack.liveness.watchdog import Liveness

DEFAULT_HEARTBEAT = SchedulerConfig().heartbeat
RAY_PARTS = ("gcs_server", "raylet", "ray::RuntimeEnvAgent", "ray::DashboardAgent")

_START_TIMEOUT = RunnersConfig().start_timeout
_COMPUTING_FACTOR = 5
"""A process that computes may well be making progress, so it gets this many times as long as one that sleeps."""
_OPERATOR_GRACE = 10.0


def of_process(
    heartbeat: float,
    socket: Path | None,
    *,
    blocking: float = 0,
    starting: float = _START_TIMEOUT,
    parts: Collection[str] = (),
) -> Liveness:
    """Return the limits of a process that may legitimately block its event loop for `blocking` seconds."""
    computing = max(_COMPUTING_FACTOR * heartbeat, blocking)
    return Liveness(socket, heartbeat, max(heartbeat, blocking), computing, starting, parts)


def of_service(config: Config, role: str, socket: Path) -> Liveness:
    # Services import the user's code as runners do, so the runners' time to start applies if it is the longer one.
    starting = max(_START_TIMEOUT, config.runners.start_timeout)
    blocking = pipeline_blocking(config) if role == "pipeline" else 0
    return of_process(config.scheduler.heartbeat, socket, blocking=blocking, starting=starting)


def of_redis(config: Config, socket: Path, password: str | None) -> Liveness:
    # A child rewrites the server's log, which grows without bound while that child is stopped.
    liveness = of_process(config.scheduler.heartbeat, socket, parts=("redis-server", "valkey-server"))
    return replace(liveness, password=password)


def of_ray_node(heartbeat: float, socket: Path) -> Liveness:
    return of_process(heartbeat, socket, parts=RAY_PARTS)


def pipeline_blocking(config: Config) -> float:
    """Return the seconds for which an operator or a reward may keep a pipeline's event loop, within its timeout."""
    rewards = [part.timeout for parts in config.reward.values() for part in parts if part.where == "pipeline"]
    return max([config.pipeline.timeout, *rewards]) + _OPERATOR_GRACE
