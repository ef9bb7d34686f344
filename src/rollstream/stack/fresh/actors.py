"""Ends the actors that a stopped run has left on a shared Ray cluster, which hold GPUs until they time out.

The module runs as a process of its own, so that the caller's process need not join the cluster.
"""

import asyncio
import logging
import subprocess
import sys
from contextlib import AsyncExitStack
from typing import Any

from rollstream.cluster.ray.environment import is_loopback
from rollstream.config import Config
from rollstream.errors import RollstreamError
from rollstream.stack.ray.join import temporary_node

log = logging.getLogger(__name__)

_TIMEOUT = 60.0


async def kill_actors(config: Config, name: str, cluster_id: str) -> None:
    """Kill a run's runners and engines, and the actor that keeps its weights, on the config's cluster."""
    command = [sys.executable, "-P", "-m", __name__, config.ray, name, cluster_id]
    try:
        async with AsyncExitStack() as exits:
            if not is_loopback():
                node = temporary_node(config.ray, _TIMEOUT, config.logs, config.scheduler.heartbeat)
                await exits.enter_async_context(node)
            await asyncio.to_thread(subprocess.run, command, capture_output=True, timeout=_TIMEOUT, check=True)
    except (subprocess.SubprocessError, RollstreamError) as error:
        cause = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip().rpartition("\n")[2] or error
        log.warning("any actors of the old run stay on Ray for up to scheduler.orphan_timeout: %s", cause)


def main(address: str, name: str, cluster_id: str) -> None:
    from rollstream.cluster.ray.connection import RayDirectory, joined, ray

    namespace = RayDirectory(name, cluster_id).namespace
    with joined(address):
        actors: Any = ray.util.list_named_actors(True)
        for actor in actors:
            if actor["namespace"] in (namespace, f"{namespace}-weights"):
                try:
                    ray.kill(ray.get_actor(actor["name"], actor["namespace"]))
                except ValueError:
                    continue  # The actor has just ended by itself.


if __name__ == "__main__":
    main(*sys.argv[1:])
