"""`rollstream join`: keeps this machine in a run's Ray cluster, and rejoins when that restarts, on any host."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

from rollstream.cluster.address import read_address
from rollstream.cluster.devices import check_cluster, device_environment, offered_devices
from rollstream.cluster.ray.environment import MULTI_NODE
from rollstream.config import Config
from rollstream.config.logs import LogsConfig
from rollstream.errors import InputError, UnavailableError
from rollstream.stack import health
from rollstream.stack.liveness.limits import DEFAULT_HEARTBEAT, of_ray_node
from rollstream.stack.ray import head as ray_head
from rollstream.stack.ray.node import NO_ACTORS, has_local_node, node_service, probe
from rollstream.stack.ray.sessions import bounded_logs
from rollstream.stack.supervision.runtime import scratch_dir, sweep_scratch
from rollstream.stack.supervision.supervisor import Supervisor
from rollstream.weights.transports.leftovers import sweeping_afterwards

log = logging.getLogger(__name__)

_MAX_STARTS = 4
_DEFAULT_LOGS = LogsConfig()
_RUNNER_TITLE = "ray::_RollstreamRunner"
_SAVE_SECONDS = 2.0

Cluster = tuple[str, Mapping[str, str]]
"""A Ray cluster's address, and the environment variables needed to join it."""


def locate(config: Config) -> Cluster:
    """Return the Ray cluster that the config names, or else the one that `up --listen` has started for the run."""
    if config.ray != "local":
        return config.ray, {}
    address = read_address(config)
    if not address.ray:
        raise UnavailableError(f"run {config.name!r} is not up in {config.dir}: start it with `rollstream up --listen`")
    if address.ray_environment.get(MULTI_NODE) != "1":
        raise InputError(f"run {config.name!r} is up for its own machine only: start it with `rollstream up --listen`")
    return address.ray, address.ray_environment


def confine_node(config: Config, resources: Mapping[str, float]) -> dict[str, float]:
    """Keep the nodes that this process starts to `engine.devices`, and return their resources with that many GPUs."""
    check_cluster(config)
    if (devices := offered_devices(config.engine.devices, is_only_node=False)) is None:
        return dict(resources)
    if resources.get("GPU", 0) > len(devices):
        raise InputError(f"--resource GPU={resources['GPU']:g}: engine.devices gives this node only {len(devices)}")
    os.environ.update(device_environment(devices))
    return {"GPU": len(devices), **resources}


async def serve_as_node(
    find: Callable[[], Cluster],
    resources: Mapping[str, float],
    host: str | None,
    timeout: float,
    *,
    target: Path | str = "",
    logs: LogsConfig = _DEFAULT_LOGS,
    heartbeat: float = DEFAULT_HEARTBEAT,
) -> None:
    """Run a node of the cluster that `find` returns, until there has been none to join for `timeout` seconds.

    `target` is the run's folder or the cluster's address. What a killed node for the same target left is removed first.
    `heartbeat` is the seconds of silence after which the node has frozen and is replaced. When this is cancelled, the
    node's runners save their work before it stops.
    """
    sweep_scratch(target)
    while True:
        address, _ = cluster = await _wait_for_cluster(find, timeout)
        with _start_node(cluster, resources, host, target, logs, heartbeat) as (supervisor, ready):
            if await _wait_for_node(supervisor, ready, address, partial(_is_unchanged, find, cluster)):
                log.info("joined the Ray cluster at %s", address)
                restarts = _restarts(supervisor)
                try:
                    while _is_unchanged(find, cluster) and _restarts(supervisor) == restarts:
                        supervisor.check()
                        health.touch()
                        await asyncio.sleep(0.5)
                except asyncio.CancelledError:
                    _let_runners_save()
                    raise
        log.warning("lost the Ray cluster at %s", address)


def _let_runners_save() -> None:
    """Send SIGTERM to this node's runners, which makes them save their work, and give them a moment to do so.

    The time is fixed, since a node that was given only Ray's address cannot ask Redis. The wait blocks the event loop,
    so that a repeated cancellation does not cut it short.
    """
    runners = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith(_RUNNER_TITLE):
                process.terminate()
                runners.append(process)
    if runners:
        log.info("giving the runners on this node %g s to save their work", _SAVE_SECONDS)
        psutil.wait_procs(runners, _SAVE_SECONDS)


@asynccontextmanager
async def temporary_node(address: str, timeout: float, logs: LogsConfig, heartbeat: float) -> AsyncIterator[None]:
    """Run a node that takes no actors, unless this machine has a node already. Ray serves only processes on nodes."""
    if address == "auto" or await asyncio.to_thread(has_local_node, address):
        yield
        return
    await _wait_for_cluster(lambda: (address, {}), timeout)
    with _start_node((address, {}), NO_ACTORS, None, address, logs, heartbeat) as (supervisor, ready):
        if not await _wait_for_node(supervisor, ready, address, lambda: True):
            raise UnavailableError(f"Ray at {address} went away while this node was joining it")
        yield


async def _wait_for_node(supervisor: Supervisor, ready: Path, address: str, wanted: Callable[[], bool]) -> bool:
    """Wait until the node is ready, or return False if the cluster has gone away.

    A failed start is retried, since Ray gives its components fixed times to start, which a busy machine can miss.
    """
    failures = 0
    while not ready.exists():
        supervisor.check()
        if not wanted():
            return False
        if failures < (failures := _restarts(supervisor)):
            if not await _is_reachable(address):
                return False
            if failures >= _MAX_STARTS:
                raise UnavailableError(f"cannot join Ray at {address}: {supervisor.log_tail('ray')}")
            log.warning("the node did not start, and will be tried again: %s", supervisor.log_tail("ray"))
        await asyncio.sleep(0.1)
    return True


def _restarts(supervisor: Supervisor) -> int:
    return sum(service.restarts for service in supervisor.services)


@contextmanager
def _start_node(
    cluster: Cluster,
    resources: Mapping[str, float],
    host: str | None,
    target: Path | str,
    logs: LogsConfig,
    heartbeat: float,
) -> Iterator[tuple[Supervisor, Path]]:
    """Start a supervised node, and yield its supervisor and the file that appears once it is ready."""
    with (
        scratch_dir(target) as runtime,
        sweeping_afterwards(),
        Supervisor(runtime) as supervisor,
        bounded_logs(supervisor, runtime, runtime, logs.max_bytes),
    ):
        node = node_service(runtime, *cluster, resources, host)
        node.liveness = of_ray_node(heartbeat, ray_head.probe_socket(runtime))
        supervisor.add(node)
        yield supervisor, ray_head.address_file(runtime)


async def _wait_for_cluster(find: Callable[[], Cluster], timeout: float) -> Cluster:
    deadline, logged = time.monotonic() + timeout, ""
    while True:
        try:
            cluster = find()
            await asyncio.to_thread(probe, cluster[0])
        except UnavailableError as error:
            if time.monotonic() >= deadline:
                raise
            if logged != (logged := str(error)):
                log.info("waiting: %s", logged)
            await asyncio.sleep(0.5)
        else:
            return cluster


async def _is_reachable(address: str) -> bool:
    try:
        return bool(await asyncio.to_thread(probe, address))
    except UnavailableError:
        return False


def _is_unchanged(find: Callable[[], Cluster], cluster: Cluster) -> bool:
    try:
        return find() == cluster
    except UnavailableError:
        return False
