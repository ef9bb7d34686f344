"""The stack is a whole run on this machine: its services, and its Redis and Ray unless the config names others."""

import asyncio
import os
import signal
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path

from rollstream.client.connect import open_store
from rollstream.cluster.address import Address, address_file, read_address, write_address
from rollstream.cluster.devices import device_environment, offered_devices
from rollstream.cluster.ray.environment import listening_environment
from rollstream.config import Config
from rollstream.errors import RollstreamError
from rollstream.stack.embedded import server_command
from rollstream.stack.folder import FolderLock, locked
from rollstream.stack.fresh.set_aside import as_new, set_aside
from rollstream.stack.fresh.settings import check_nothing_hidden
from rollstream.stack.listening import Listening, prepare
from rollstream.stack.liveness import limits, probe, redis_report
from rollstream.stack.preflight import preflight
from rollstream.stack.ray import head as ray_head
from rollstream.stack.ray.sessions import bounded_logs, remove_old_sessions
from rollstream.stack.services import CONFIG_VARIABLE, inspect_redis
from rollstream.stack.supervision.runtime import runtime_dir
from rollstream.stack.supervision.supervisor import MAX_CRASHES, Service, Supervisor, until_failure
from rollstream.stack.torn_copy import mend_if_torn
from rollstream.stack.verify.aof import naming_damage
from rollstream.store import Store
from rollstream.store.log.history import History
from rollstream.store.recovery.resume import was_interrupted
from rollstream.store.registry import HEARTBEAT_INTERVAL, Process, this_process
from rollstream.store.tasks.cleanups import Cleanups
from rollstream.util.aio import cancel, race
from rollstream.weights.cleanup import remove_unannounced
from rollstream.weights.transports.leftovers import sweeping_afterwards

_EMBEDDED_RETRY_TIMEOUT = 300.0  # The embedded server may have a long log to replay.
_EXTERNAL_RETRY_TIMEOUT = 5.0
# It takes up to four crashes to isolate a group that kills a pipeline worker, and a few such must not stop the run.
_MAX_PIPELINE_CRASHES = 20


class Stack:
    """A run's processes on this machine. `open_stack` returns one whose Redis is up, and `services` starts the rest."""

    def __init__(
        self, config: Config, supervisor: Supervisor, runtime: Path, store: Store, listening: Listening | None
    ) -> None:
        self._listening = listening
        self.config, self.supervisor, self.store, self._runtime = config, supervisor, store, runtime
        self._address = Address(redis=store.client.url if config.redis == "embedded" else None)
        self._report_socket = runtime / "supervisor.sock"
        self._address.supervisor = str(self._report_socket)

    @asynccontextmanager
    async def services(self) -> AsyncIterator[None]:
        """Start Ray and the services. On exit, give the archiver a few seconds to write what has finished."""
        await self.store.registry.forget_processes()
        control, notes = self.store.control, self.store.notes
        for value in (control.fatal_error, control.runner_count, notes.placement, notes.feeder, notes.feeding):
            await value.set(None)
        await self.store.batches.reset_breaker()
        await remove_unannounced(self.store, self.config.dir)
        if self.config.plan:
            await self.store.batches.end_of_data(False)
        devices = await asyncio.to_thread(offered_devices, self.config.engine.devices, is_only_node=not self._listening)
        head = self._add_ray(devices) if self.config.ray == "local" else None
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
            self._announce_stop()
            await cancel(watch)
            if self.config.episode_cleanup and not self.supervisor.failure:
                await self._await_cleanups()
            with suppress(RollstreamError, TimeoutError):
                await asyncio.wait_for(History(self.store.log, None).flush(timeout=10), 12)

    async def drain(self) -> None:
        """Stop granting leases, and wait up to `runners.drain_timeout` for the runners and the pipeline to finish."""
        self._announce_stop()
        registry = self.store.registry
        with suppress(RollstreamError, TimeoutError):
            async with asyncio.timeout(self.config.runners.drain_timeout):
                await self.store.control.runner_count.set(0)
                while (
                    any(p.role == "runner" for p in await registry.processes()) or (await self.store.ledger()).scoring
                ):
                    await asyncio.sleep(0.1)

    def _announce_stop(self) -> None:
        self._address.stopping = True
        with suppress(OSError, RollstreamError):
            # The folder may have been moved, or taken over by another stack, whose address file must stay.
            if not self.supervisor.failure and read_address(self.config).supervisor == self._address.supervisor:
                write_address(self.config, self._address)

    async def _await_cleanups(self) -> None:
        """Wait up to `runners.drain_timeout` for the hooks of the episodes that have ended, if any runner is up."""
        cleanups, registry = Cleanups(self.store.client), self.store.registry
        with suppress(RollstreamError, TimeoutError):
            async with asyncio.timeout(self.config.runners.drain_timeout):
                while await cleanups.episode_owners() and any(p.role == "runner" for p in await registry.processes()):
                    await asyncio.sleep(0.1)

    async def failed(self) -> None:
        """Wait until the supervisor gives up on a service, and raise its error."""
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
        command = [sys.executable, "-P", "-m", "rollstream.stack", role, name]
        socket = self._runtime / f"{name}.sock"
        environment = os.environ | {CONFIG_VARIABLE: self.config.model_dump_json(), probe.VARIABLE: str(socket)}
        environment |= self.config._invocation.as_environment()
        crashes = _MAX_PIPELINE_CRASHES if role == "pipeline" else MAX_CRASHES
        service = Service(name, command, environment, finishes, needs, stop_signal=stop_signal, max_crashes=crashes)
        service.liveness = limits.of_service(self.config, role, socket)
        self.supervisor.add(service)

    def _add_ray(self, devices: list[int] | None) -> Service:
        def forget_last_start() -> None:
            remove_old_sessions(self._runtime)
            ray_head.address_file(self._runtime).unlink(missing_ok=True)
            self._address.ray = None
            write_address(self.config, self._address)

        joining, host = ray_head.joining_environment(), None
        if self._listening:
            joining, host = listening_environment(self._listening.token), self._listening.host
        self._address.ray_environment = joining
        command = ray_head.head_command(self._runtime, host, None if devices is None else len(devices))
        environment = ray_head.head_environment(self._runtime, joining) | device_environment(devices)
        head = Service("ray", command, environment, before_start=forget_last_start, stop_signal=signal.SIGKILL)
        # The head exits with an error whenever a part of Ray is killed, so only a failed start counts against it.
        head.has_served = lambda: bool(self._address.ray)
        head.liveness = limits.of_ray_node(self.config.scheduler.heartbeat, ray_head.probe_socket(self._runtime))
        return self.supervisor.add(head)

    async def _watch(self) -> None:
        report = redis_report.serve(self._report_socket, self._redis_trouble)
        await race(self._announce_ray(), self._send_heartbeats(), report)

    def _redis_trouble(self) -> str | None:
        return next((service.trouble() for service in self.supervisor.services if service.name == "redis"), None)

    async def _announce_ray(self) -> None:
        """Copy the Ray head's address into the run's address file, each time that the head has started."""
        while True:
            with suppress(OSError):
                if not self._address.ray:
                    self._address.ray = ray_head.address_file(self._runtime).read_text()
                    write_address(self.config, self._address)
            await asyncio.sleep(1 if self._address.ray or self.config.ray != "local" else 0.05)

    async def _send_heartbeats(self) -> None:
        """Send heartbeats for the processes that send none themselves, and pass any failure on to waiting clients."""
        me = this_process("supervisor")
        while True:
            troubles = [trouble for service in self.supervisor.services if (trouble := service.trouble())]
            me.detail = {"troubles": troubles} if troubles else {}
            others = [
                Process(service.name, service.name, me.host, process.pid, detail={"restarts": service.restarts})
                for service in self.supervisor.services
                if service.name in ("redis", "ray", "feeder") and (process := service.process)
            ]
            with suppress(RollstreamError):
                await self.store.registry.heartbeat([me, *others], [s.name for s in self.supervisor.services if s.done])
                if self.supervisor.failure:
                    await self.store.control.fatal_error.set(str(self.supervisor.failure))
            await asyncio.sleep(HEARTBEAT_INTERVAL)


@contextmanager
def _cleaning_up(config: Config, lock: FolderLock) -> Iterator[None]:
    """Remove any stale address file, and on exit this stack's, unless the folder has been lost."""
    address_file(config).unlink(missing_ok=True)
    try:
        yield
    finally:
        if not lock.lost:
            address_file(config).unlink(missing_ok=True)


@asynccontextmanager
async def open_stack(config: Config, listen: str | None = None) -> AsyncIterator[Stack]:
    """Lock the run's folder, start any embedded Redis, and open the store. On exit, stop every process started."""
    await mend_if_torn(config)
    async with AsyncExitStack() as exits:
        lock = await exits.enter_async_context(locked(config.dir))
        runtime = exits.enter_context(runtime_dir(config.dir))
        exits.enter_context(_cleaning_up(config, lock))
        exits.enter_context(sweeping_afterwards())
        supervisor = exits.enter_context(Supervisor(config.dir, runtime))
        lock.on_loss = supervisor.abort
        exits.enter_context(bounded_logs(supervisor, config.dir, runtime, config.logs.max_bytes))
        listening = prepare(config.dir, listen) if listen else None
        url, retry_timeout = config.redis, _EXTERNAL_RETRY_TIMEOUT
        if url == "embedded":
            url = listening.redis_url if listening else f"unix://{runtime}/redis.sock"
            retry_timeout = _EMBEDDED_RETRY_TIMEOUT
            command = server_command(config.dir / "redis", runtime / "redis.sock", listening=listening)
            liveness = limits.of_redis(config, runtime / "redis.sock", listening.password if listening else None)
            supervisor.add(Service("redis", command, os.environ, liveness=liveness))
        else:
            await inspect_redis(config, retry_timeout)
        opening = open_store(url, config.name, retry_timeout, config, owns_folder=True)
        with naming_damage(config.dir / "redis", supervisor):
            store = await race(opening, until_failure(supervisor))
        exits.push_async_callback(store.close)
        yield Stack(config, supervisor, runtime, store, listening)


@asynccontextmanager
async def running(config: Config, listen: str | None = None, *, fresh: bool = False) -> AsyncIterator[Stack]:
    """Check the inputs and start the whole stack, which may still be loading when this yields.

    `listen` is the address at which to serve other hosts. With `fresh`, any run in the folder is set aside first.
    """
    fresh = fresh or was_interrupted(config.dir)
    check_nothing_hidden(config)
    await asyncio.to_thread(preflight, as_new(config) if fresh else config, listening=bool(listen))
    if fresh:
        await set_aside(config)
    async with open_stack(config, listen) as stack, stack.services():
        yield stack
