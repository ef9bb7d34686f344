"""The drill's test bed: the stack that `rollstream up` starts, plus a standby, a reader and a proxy for Redis."""

import asyncio
import os
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from rollstream.client.connect import connect_async
from rollstream.client.run import AsyncRun
from rollstream.cluster.address import read_address
from rollstream.cluster.ids import QUARANTINE
from rollstream.config import load_config
from rollstream.drill import workload
from rollstream.drill.faults import Target
from rollstream.drill.proxy import Proxy
from rollstream.stack.embedded import server_command
from rollstream.stack.liveness import limits
from rollstream.stack.stack import Stack, running
from rollstream.stack.supervision.supervisor import Service, Supervisor


@dataclass
class Testbed:
    """A running stack, with the extra processes that the drill needs."""

    folder: Path
    stack: Stack
    run: AsyncRun
    proxy: Proxy
    redis: Service
    reader: Service
    ray: Service

    async def _processes(self, role: Target) -> list[tuple[psutil.Process, str]]:
        """List a role's live processes with their states.

        Only this process's descendants count, whatever Redis lists.
        """
        if service := {"redis": self.redis, "reader": self.reader}.get(role.name):
            listed = [(process.pid, "up")] if (process := service.process) else []
        elif role.name == "ray":
            listed = [(pid, "up") for pid in self._ray_pids()]
        else:
            entries = await self.stack.store.registry.processes()
            listed = [(p.pid, p.state) for p in entries if p.role == role.name and p.name != str(QUARANTINE) and p.pid]
        found = []
        for pid, state in listed:
            with suppress(psutil.Error):
                candidate = psutil.Process(pid)
                ours = os.getpid() in [parent.pid for parent in candidate.parents()]
                if ours and candidate.status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED):
                    found.append((candidate, state))
        return found

    def _ray_pids(self) -> list[int]:
        """List Ray's head, GCS server and raylet, or none while the cluster is starting."""
        with suppress(psutil.Error):
            if (head := self.ray.process) and read_address(self.stack.config).ray:
                parts = sorted((child.name(), child.pid) for child in psutil.Process(head.pid).children())
                return [head.pid, *(pid for name, pid in parts if name in ("gcs_server", "raylet"))]
        return []

    def exits(self) -> Counter[str]:
        """Count the exits of each role's supervised processes, whatever caused them."""
        counts = Counter[str]()
        for service in (self.redis, *self.stack.supervisor.services):
            counts["scheduler" if service.name == "standby" else service.name.partition("-")[0]] += service.restarts
        return counts

    async def targets(self, role: Target) -> list[psutil.Process]:
        """List the processes that are up in a role, or none while any of the role's processes is still missing."""
        healthy = [(process, state) for process, state in await self._processes(role) if state in ("up", "standby")]
        working = [process for process, state in healthy if state == "up"]
        complete = len(healthy) >= role.count and (role.name != "scheduler" or len(working) == 1)
        return working if complete else []


@asynccontextmanager
async def open_testbed(folder: Path, groups_per_step: int, heartbeat: float) -> AsyncIterator[Testbed]:
    """Start a test bed in `folder`, and stop all its processes on exit."""
    async with AsyncExitStack() as exits:
        sockets = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="rs-", dir="/tmp")))
        server = server_command(folder / "server" / "data", sockets / "redis.sock")
        redis = Service("redis", server, os.environ, liveness=limits.of_process(heartbeat, sockets / "redis.sock"))
        exits.enter_context(Supervisor(folder / "server")).add(redis)
        proxy = exits.enter_context(Proxy(sockets / "proxy.sock", sockets / "redis.sock"))

        settings = workload.SETTINGS | {"name": "drill", "dir": "run", "redis": proxy.url}
        # The lock expires before a silent scheduler is killed, so that a paused leader wakes up deposed.
        settings["scheduler"] = workload.SETTINGS["scheduler"] | {"heartbeat": heartbeat, "leader_ttl": heartbeat / 2}
        settings["training"] = {"groups_per_step": groups_per_step, "max_staleness": workload.MAX_STALENESS}
        path = folder / "run.yaml"
        path.write_text(yaml.safe_dump(settings, sort_keys=False))
        stack = await exits.enter_async_context(running(load_config(path)))

        while not (ray := next((service for service in stack.supervisor.services if service.name == "ray"), None)):
            await asyncio.sleep(0.05)

        def service_of(name: str, *arguments: str) -> Service:
            command = [sys.executable, "-P", "-m", *arguments, str(path)]
            return Service(name, command, os.environ, finishes=True, stop_signal=signal.SIGKILL)

        standby = service_of("standby", "rollstream", "scheduler")
        standby.needs, standby.liveness = ray, limits.of_process(heartbeat, None)
        stack.supervisor.add(standby)
        reader = stack.supervisor.add(service_of("reader", "rollstream.drill.reader"))
        yield Testbed(folder, stack, await exits.enter_async_context(connect_async(path)), proxy, redis, reader, ray)
