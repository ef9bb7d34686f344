"""The drill's test bed: the stack that `rollstream up` starts, plus a standby, a reader and a proxy for Redis."""

import asyncio
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil
import yaml

from rollstream.client.connect import connect_async
from rollstream.client.run import AsyncRun
from rollstream.cluster.address import read_address
from rollstream.cluster.ids import QUARANTINE
from rollstream.config import load_config
from rollstream.drill import workload
from rollstream.drill.faults import Target
from rollstream.drill.leftovers import leftovers
from rollstream.drill.proxy import Proxy
from rollstream.errors import RollstreamError
from rollstream.stack.embedded import server_command
from rollstream.stack.liveness import limits
from rollstream.stack.stack import Stack, running
from rollstream.stack.supervision import processes
from rollstream.stack.supervision.supervisor import Service, Supervisor

T = TypeVar("T")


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
    timeout: float = 120.0
    """The most seconds for which `until` waits."""
    last_fault: float = 0.0
    """The monotonic time of the latest fault."""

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
                if _is_descendant(candidate) and candidate.status() not in (
                    psutil.STATUS_ZOMBIE,
                    psutil.STATUS_STOPPED,
                ):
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
            counts[_role_of(service)] += service.restarts
        return counts

    def _stack_services(self) -> list[Service]:
        return [service for service in (self.redis, *self.stack.supervisor.services) if service is not self.reader]

    def stack_roles(self) -> Counter[str]:
        """Count the run's supervised processes by role."""
        return Counter(map(_role_of, self._stack_services()))

    def stack_processes(self) -> list[psutil.Process]:
        """List every process of the run, with Redis first. Only this process's descendants count."""
        leaders = [process.pid for service in self._stack_services() if (process := service.process)]
        return [member for pid in leaders for member in processes.family(pid) if _is_descendant(member)]

    async def targets(self, role: Target) -> list[psutil.Process]:
        """List the processes that are up in a role, or none while any of the role's processes is still missing."""
        healthy = [(process, state) for process, state in await self._processes(role) if state in ("up", "standby")]
        working = [process for process, state in healthy if state == "up"]
        complete = len(healthy) >= role.count and (role.name != "scheduler" or len(working) == 1)
        return working if complete else []

    async def until(self, what: str, condition: Callable[[], Awaitable[T]]) -> T:
        """Poll `condition` until it returns something true, and return that. `what` names it in the timeout error.

        The time runs from the latest fault, since one that overlaps may hold up the recovery from another.
        """
        began = time.monotonic()
        while not (value := await condition()):
            if time.monotonic() > max(began, self.last_fault) + self.timeout:
                raise RollstreamError(f"waited {self.timeout:g} s for {what}")
            await asyncio.sleep(0.1)
        return value

    async def finish(self) -> None:
        """End the data, and wait until the reader has it all and Redis holds no work and no group.

        A killed writer's blobs stay until they have expired.
        """
        store = self.stack.store

        async def is_read() -> bool:
            return self.reader.done

        async def is_empty() -> bool:
            return not await leftovers(store.client)

        await self.run.end_of_data()
        await self.until("the reader to reach the end", is_read)
        await store.log.request_archive()
        try:
            await self.until("Redis to be emptied", is_empty)
        except RollstreamError as error:
            raise RollstreamError(f"{error}, and it still has {', '.join(await leftovers(store.client))}") from None


def _role_of(service: Service) -> str:
    return "scheduler" if service.name == "standby" else service.name.partition("-")[0]


def _is_descendant(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return os.getpid() in [parent.pid for parent in process.parents()]
    return False


@asynccontextmanager
async def open_testbed(
    folder: Path, settings: dict[str, Any], groups_per_step: int, heartbeat: float, *, episodes: bool = False
) -> AsyncIterator[Testbed]:
    """Start a test bed in `folder` with a workload's `settings`, and stop all its processes on exit.

    `episodes` says that the workload is the episode drill's, which drops no replies and so bypasses the proxy.
    """
    async with AsyncExitStack() as exits:
        sockets = Path(exits.enter_context(tempfile.TemporaryDirectory(prefix="rs-", dir="/tmp")))
        server = server_command(folder / "server" / "data", sockets / "redis.sock")
        redis = Service("redis", server, os.environ, liveness=limits.of_process(heartbeat, sockets / "redis.sock"))
        exits.enter_context(Supervisor(folder / "server")).add(redis)
        proxy = exits.enter_context(Proxy(sockets / "proxy.sock", sockets / "redis.sock"))

        # The proxy's threads wait for this process's GIL. That would lengthen each `once` step by two slow writes.
        url = f"unix://{proxy.server}" if episodes else proxy.url
        settings = settings | {"name": "drill", "dir": "run", "redis": url}
        # The lock expires before a silent scheduler is killed, so that a paused leader wakes up deposed.
        settings["scheduler"] = settings["scheduler"] | {"heartbeat": heartbeat, "leader_ttl": heartbeat / 2}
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
        reader = stack.supervisor.add(
            service_of("reader", "rollstream.drill.reader", *(["--episodes"] if episodes else []))
        )
        yield Testbed(folder, stack, await exits.enter_async_context(connect_async(path)), proxy, redis, reader, ray)
