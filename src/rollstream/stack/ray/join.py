"""`rollstream join`: keeps this machine a node of a run's Ray cluster, wherever and however often that starts."""

import asyncio
import logging
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path

from rollstream.cluster.address import read_address
from rollstream.cluster.ray.environment import MULTI_NODE
from rollstream.config import Config
from rollstream.errors import InputError, UnavailableError
from rollstream.stack import health
from rollstream.stack.ray import head as ray_head
from rollstream.stack.ray.node import NO_ACTORS, is_member, node_service, reach
from rollstream.stack.supervisor import Supervisor

log = logging.getLogger(__name__)

_MOST_STARTS = 4

Cluster = tuple[str, Mapping[str, str]]
"""Its address, and the environment that it takes to join it."""


def locate(config: Config) -> Cluster:
    if config.ray != "local":
        return config.ray, {}
    address = read_address(config)
    if not address.ray:
        raise UnavailableError(f"run {config.name!r} is not up in {config.dir}: start it with `rollstream up --listen`")
    if address.ray_environment.get(MULTI_NODE) != "1":
        raise InputError(f"run {config.name!r} is up for its own machine only: start it with `rollstream up --listen`")
    return address.ray, address.ray_environment


async def serve_as_node(
    find: Callable[[], Cluster], resources: Mapping[str, float], host: str | None, timeout: float
) -> None:
    """Raises once there has been no cluster to join for `timeout` seconds."""
    while True:
        address, joining = cluster = await _reachable(find, timeout)
        with _node(address, joining, resources, host) as (supervisor, ready):
            if await _started(supervisor, ready, address, partial(_still_there, find, cluster)):
                log.info("joined the Ray cluster at %s", address)
                restarts = _restarts(supervisor)
                while _still_there(find, cluster) and _restarts(supervisor) == restarts:
                    supervisor.check()
                    health.touch()
                    await asyncio.sleep(0.5)
        log.warning("lost the Ray cluster at %s", address)


@asynccontextmanager
async def membership(address: str, timeout: float) -> AsyncIterator[None]:
    """Ray serves only processes on its nodes, so on any other machine, be a node that takes no actors meanwhile."""
    if address == "auto" or await asyncio.to_thread(is_member, address):
        yield
        return
    await _reachable(lambda: (address, {}), timeout)
    with _node(address, {}, NO_ACTORS, None) as (supervisor, ready):
        if not await _started(supervisor, ready, address, lambda: True):
            raise UnavailableError(f"Ray at {address} went away while this node was joining it")
        yield


async def _started(supervisor: Supervisor, ready: Path, address: str, wanted: Callable[[], bool]) -> bool:
    """False if the cluster went away. Ray gives its parts fixed times to start, so on a busy machine try again."""
    failures = 0
    while not ready.exists():
        supervisor.check()
        if not wanted():
            return False
        if failures < (failures := _restarts(supervisor)):
            if not await _answers(address):
                return False
            if failures >= _MOST_STARTS:
                raise UnavailableError(f"cannot join Ray at {address}: {supervisor.last_words('ray')}")
            log.warning("the node did not start, and will be tried again: %s", supervisor.last_words("ray"))
        await asyncio.sleep(0.1)
    return True


def _restarts(supervisor: Supervisor) -> int:
    return sum(service.restarts for service in supervisor.services)


@contextmanager
def _node(
    address: str, joining: Mapping[str, str], resources: Mapping[str, float], host: str | None
) -> Iterator[tuple[Supervisor, Path]]:
    scratch = tempfile.TemporaryDirectory(prefix="rs-", dir="/tmp", ignore_cleanup_errors=True)
    with scratch as name, Supervisor(runtime := Path(name)) as supervisor:
        supervisor.add(node_service(runtime, address, joining, resources, host))
        yield supervisor, ray_head.address_file(runtime)


async def _reachable(find: Callable[[], Cluster], timeout: float) -> Cluster:
    deadline, said = time.monotonic() + timeout, ""
    while True:
        try:
            cluster = find()
            await asyncio.to_thread(reach, cluster[0])
        except UnavailableError as error:
            if time.monotonic() >= deadline:
                raise
            if said != (said := str(error)):
                log.info("waiting: %s", said)
            await asyncio.sleep(0.5)
        else:
            return cluster


async def _answers(address: str) -> bool:
    try:
        return bool(await asyncio.to_thread(reach, address))
    except UnavailableError:
        return False


def _still_there(find: Callable[[], Cluster], cluster: Cluster) -> bool:
    try:
        return find() == cluster
    except UnavailableError:
        return False
