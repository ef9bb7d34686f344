"""The drill's test bed: the stack that `rollstream up` starts, plus a standby, a reader and a proxy for Redis."""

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
from rollstream.cluster.ids import QUARANTINE
from rollstream.config import load_config
from rollstream.drill import workload
from rollstream.drill.faults import Target
from rollstream.drill.proxy import Proxy
from rollstream.stack.embedded import server_command
from rollstream.stack.stack import Stack, running
from rollstream.stack.supervision.supervisor import Service, Supervisor


@dataclass
class Testbed:
    """A running stack, with the extra processes that the drill needs."""

    stack: Stack
    run: AsyncRun
    proxy: Proxy
    redis: Service
    reader: Service

    async def processes(self, role: Target) -> list[tuple[psutil.Process, str]]:
        """List a role's live processes with their states.

        Only this process's descendants count, whatever Redis lists.
        """
        if service := {"redis": self.redis, "reader": self.reader}.get(role.name):
            listed = [(process.pid, "up")] if (process := service.process) else []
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

    def exits(self) -> Counter[str]:
        """Count the exits of each role's supervised processes, whatever caused them."""
        counts = Counter[str]()
        for service in (self.redis, *self.stack.supervisor.services):
            counts["scheduler" if service.name == "standby" else service.name.partition("-")[0]] += service.restarts
        return counts

    async def targets(self, role: Target) -> list[psutil.Process]:
        """List the processes that are up in a role, or none while any of the role's processes is still missing."""
        healthy = [(process, state) for process, state in await self.processes(role) if state in ("up", "standby")]
        working = [process for process, state in healthy if state == "up"]
        complete = len(healthy) >= role.count and (role.name != "scheduler" or len(working) == 1)
        return working if complete else []


@asynccontextmanager
async def open_testbed(folder: Path, groups_per_step: int, heartbeat: float) -> AsyncIterator[Testbed]:
    """Start a test bed in `folder`, and stop all its processes on exit."""
    async with AsyncExitStack() as exits:
        sockets = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="rs-", dir="/tmp")))
        server = server_command(folder / "server" / "data", sockets / "redis.sock")
        redis = exits.enter_context(Supervisor(folder / "server")).add(Service("redis", server, os.environ))
        proxy = exits.enter_context(Proxy(sockets / "proxy.sock", sockets / "redis.sock"))

        settings = workload.SETTINGS | {"name": "drill", "dir": "run", "redis": proxy.url}
        settings["scheduler"] = workload.SETTINGS["scheduler"] | {"heartbeat": heartbeat}
        path = folder / "run.yaml"
        path.write_text(yaml.safe_dump(settings | {"training": {"groups_per_step": groups_per_step}}, sort_keys=False))
        stack = await exits.enter_async_context(running(load_config(path)))

        def add(name: str, *arguments: str) -> Service:
            command = [sys.executable, "-P", "-m", *arguments, str(path)]
            return stack.supervisor.add(Service(name, command, os.environ, finishes=True, stop_signal=signal.SIGKILL))

        add("standby", "rollstream", "scheduler")
        reader = add("reader", "rollstream.drill.reader")
        yield Testbed(stack, await exits.enter_async_context(connect_async(path)), proxy, redis, reader)
