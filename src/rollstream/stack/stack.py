"""A whole run on this machine: its Redis and Ray unless the config names others, and its services."""

import asyncio
import os
import shutil
import signal
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from rollstream.client.connect import open_store
from rollstream.cluster.address import Address, address_file, write_address
from rollstream.cluster.ray.environment import listening_environment
from rollstream.config import Config
from rollstream.errors import RollstreamError
from rollstream.stack.embedded import server_command
from rollstream.stack.folder import FolderLock, locked, runtime_dir
from rollstream.stack.listening import Listening, prepare
from rollstream.stack.preflight import preflight
from rollstream.stack.ray import head as ray_head
from rollstream.stack.services import CONFIG_VARIABLE, inspect_redis
from rollstream.stack.supervisor import LOOK_EVERY, MOST_CRASHES, Service, Supervisor
from rollstream.store import Store
from rollstream.store.log.history import History
from rollstream.store.registry import HEARTBEAT_INTERVAL, Process, this_process
from rollstream.util.aio import cancel, race

_EMBEDDED_PATIENCE = 300.0  # It may have a long log to replay.
_EXTERNAL_PATIENCE = 5.0
# It takes up to four crashes to find one group that kills a pipeline worker, and a few such must not stop the run.
_MOST_PIPELINE_CRASHES = 20


class Stack:
    """Made by `open_stack`, with its Redis up."""

    def __init__(
        self, config: Config, supervisor: Supervisor, runtime: Path, store: Store, listening: Listening | None
    ) -> None:
        self._listening = listening
        self.config, self.supervisor, self.store, self._runtime = config, supervisor, store, runtime
        self._address = Address(redis=store.client.url if config.redis == "embedded" else None)

    @asynccontextmanager
    async def services(self) -> AsyncIterator[None]:
        await self.store.registry.forget_processes()
        control, notes = self.store.control, self.store.notes
        for value in (control.fatal_error, control.runner_count, notes.placement, notes.feeder):
            await value.set(None)
        if self.config.plan:
            await self.store.batches.end_of_data(False)
        head = self._add_ray() if self.config.ray == "local" else None
        write_address(self.config, self._address)
        for index in range(self.config.pipeline.workers):
            self._add("pipeline", index, needs=head if self.config.models else None)
        for index in range(self.config.scorers.count if self.config.needs_scorers else 0):
            self._add("scorer", index)
        if self.config.gateway:
            self._add("gateway")
        if self.config.sources:
            self._add("feeder", finishes=True)
        self._add("scheduler", needs=head, stop_signal=signal.SIGINT)
        watch = asyncio.create_task(self._watch())
        try:
            yield
        finally:
            await cancel(watch)
            with suppress(RollstreamError, TimeoutError):
                await asyncio.wait_for(History(self.store.log, None).flush(timeout=10), 12)

    async def drain(self) -> None:
        """Lease nothing more, and wait a while for the runners and the pipeline to finish what they hold."""
        registry = self.store.registry
        with suppress(RollstreamError, TimeoutError):
            async with asyncio.timeout(self.config.runners.drain_timeout):
                await self.store.control.runner_count.set(0)
                while (
                    any(p.role == "runner" for p in await registry.processes()) or (await self.store.ledger()).scoring
                ):
                    await asyncio.sleep(0.1)

    async def failed(self) -> None:
        """Raises once the supervisor has given up on a service."""
        await until_failure(self.supervisor)

    def _add(
        self,
        role: str,
        index: int = 0,
        *,
        finishes: bool = False,
        needs: Service | None = None,
        stop_signal: int = signal.SIGTERM,
    ) -> None:
        name = f"{role}-{index}" if index else role
        command = [sys.executable, "-P", "-m", "rollstream.stack.services", role, name]
        environment = os.environ | {CONFIG_VARIABLE: self.config.model_dump_json()}
        most = _MOST_PIPELINE_CRASHES if role == "pipeline" else MOST_CRASHES
        service = Service(name, command, environment, finishes, needs, stop_signal=stop_signal, most_crashes=most)
        self.supervisor.add(service)

    def _add_ray(self) -> Service:
        def forget_address() -> None:
            ray_head.address_file(self._runtime).unlink(missing_ok=True)
            self._address.ray = None
            write_address(self.config, self._address)

        joining, host = ray_head.joining_environment(), None
        if self._listening:
            joining, host = listening_environment(self._listening.token), self._listening.host
        self._address.ray_environment = joining
        command = ray_head.head_command(self._runtime, host)
        environment = ray_head.head_environment(self._runtime, joining)
        head = Service("ray", command, environment, before_start=forget_address, stop_signal=signal.SIGKILL)
        return self.supervisor.add(head)

    async def _watch(self) -> None:
        await race(self._announce_ray(), self._beat())

    async def _announce_ray(self) -> None:
        while True:
            with suppress(OSError):
                if not self._address.ray:
                    self._address.ray = ray_head.address_file(self._runtime).read_text()
                    write_address(self.config, self._address)
            await asyncio.sleep(1 if self._address.ray or self.config.ray != "local" else 0.05)

    async def _beat(self) -> None:
        """Speak for the processes that cannot, and pass a failure on to every waiting client."""
        me = this_process("supervisor")
        while True:
            mute = [
                Process(service.name, service.name, me.host, process.pid, detail={"restarts": service.restarts})
                for service in self.supervisor.services
                if service.name in ("redis", "ray", "feeder") and (process := service.process)
            ]
            with suppress(RollstreamError):
                await self.store.registry.heartbeat([me, *mute], [s.name for s in self.supervisor.services if s.done])
                if self.supervisor.failure:
                    await self.store.control.fatal_error.set(str(self.supervisor.failure))
            await asyncio.sleep(HEARTBEAT_INTERVAL)


async def until_failure(supervisor: Supervisor) -> NoReturn:
    while True:
        supervisor.check()
        await asyncio.sleep(LOOK_EVERY)


@contextmanager
def _tidy(config: Config, runtime: Path, hold: FolderLock) -> Iterator[None]:
    address_file(config).unlink(missing_ok=True)
    try:
        yield
    finally:
        if not hold.lost:
            address_file(config).unlink(missing_ok=True)
        shutil.rmtree(runtime, ignore_errors=True)


@asynccontextmanager
async def open_stack(config: Config, listen: str | None = None) -> AsyncIterator[Stack]:
    """Take the run's folder and open its store. Leaving ends every process that was started."""
    async with AsyncExitStack() as exits:
        hold = await exits.enter_async_context(locked(config.dir))
        runtime = runtime_dir(config.dir)
        exits.enter_context(_tidy(config, runtime, hold))
        supervisor = exits.enter_context(Supervisor(config.dir))
        hold.on_loss = supervisor.abort
        listening = prepare(config.dir, listen) if listen else None
        url, retry_timeout = config.redis, _EXTERNAL_PATIENCE
        if url == "embedded":
            url, retry_timeout = (
                listening.redis_url if listening else f"unix://{runtime}/redis.sock",
                _EMBEDDED_PATIENCE,
            )
            command = server_command(config.dir / "redis", runtime / "redis.sock", listening=listening)
            supervisor.add(Service("redis", command, os.environ))
        else:
            await inspect_redis(config, retry_timeout)
        opening = open_store(url, config.name, retry_timeout, config, owns_folder=True)
        store = await race(opening, until_failure(supervisor))
        exits.push_async_callback(store.close)
        yield Stack(config, supervisor, runtime, store, listening)


@asynccontextmanager
async def running(config: Config, listen: str | None = None) -> AsyncIterator[Stack]:
    """The whole stack, started but perhaps still loading. `listen` is the address at which to serve other hosts."""
    await asyncio.to_thread(preflight, config, listening=bool(listen))
    async with open_stack(config, listen) as stack, stack.services():
        yield stack
