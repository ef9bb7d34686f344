"""Answers probes for a Ray node, by calling its raylet and, on a head, its GCS server.

These are real calls, since a server's network threads would answer a mere ping while its event loops are deadlocked.
Beside a head that `ray start` runs in the same session, use `python -m rollstream.stack.liveness.ray_node ADDRESS`.
"""

import asyncio
import os
import socket
import sys
from contextlib import suppress
from typing import Any

import psutil

from rollstream.stack import health
from rollstream.stack.liveness import probe
from rollstream.stack.liveness.service import probe_socket
from rollstream.stack.supervision import processes
from rollstream.util.aio import race

_CALL_TIMEOUT = 30
_RETRY_DELAY = 0.5


class NodeServers:
    """The servers of the Ray node that runs in this process's session."""

    def __init__(self, address: str, *, is_head: bool) -> None:
        self._address, self._is_head = address, is_head
        self._gcs: Any = None
        self._raylet: Any = None

    async def answer(self) -> bytes:
        """Return a probe's answer once the servers have replied, however long that takes."""
        while True:
            with suppress(Exception):  # Ray's clients raise many types, and each only means that there was no reply.
                if not self._raylet:
                    await asyncio.to_thread(self._connect)
                if self._is_head:
                    await asyncio.to_thread(self._call_gcs)
                await self._raylet.async_get_worker_pids(timeout_ms=_CALL_TIMEOUT * 1000)
                return probe.READY
            await asyncio.sleep(_RETRY_DELAY)

    def _call_gcs(self) -> None:
        # The server has one thread for nodes, one for its key-value store, and its main one for jobs and actors.
        self._gcs.get_all_node_info(_CALL_TIMEOUT)
        self._gcs.internal_kv_exists(b"probe", None, _CALL_TIMEOUT)
        self._gcs.get_all_job_info(job_or_submission_id="probe", timeout=_CALL_TIMEOUT)

    def _connect(self) -> None:
        from ray import _raylet

        clients: Any = _raylet
        (raylet,) = (process for process in processes.family(os.getsid(0)) if _is_raylet(process))
        self._gcs = self._gcs or clients.GcsClient(address=self._address)
        nodes = self._gcs.get_all_node_info(_CALL_TIMEOUT).values()
        (own,) = (node for node in nodes if f"--node_id={node.node_id.hex()}" in raylet.cmdline())
        self._raylet = clients.RayletClient(own.node_manager_address, own.node_manager_port)


def _is_raylet(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.name() == "raylet"
    return False


async def _serve_container(servers: NodeServers, server: socket.socket) -> None:
    await race(health.keep_touching(servers.answer), probe.answer_probes(server, servers.answer))


if __name__ == "__main__":
    if not (path := probe_socket()):
        sys.exit(f"{probe.VARIABLE} must name the socket at which to answer")
    asyncio.run(_serve_container(NodeServers(sys.argv[1], is_head=True), probe.listen(path)))
