"""The actor manager keeps a live actor behind each replica: it adopts or starts one, watches it, and replaces it.

Heartbeats travel over Ray and not through Redis, so an outage of Redis kills nothing.
"""

import asyncio
import logging
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Generic, Literal, NoReturn, Protocol, cast

from rollstream.cluster.actors import ActorApi, Heartbeat, RunnerApi
from rollstream.cluster.handles import ActorLostError, Api, Factory, Handle
from rollstream.cluster.ids import ActorId, ReplicaId
from rollstream.config import Config
from rollstream.engines.protocol import EngineApi
from rollstream.errors import FencedError, RollstreamError
from rollstream.store.registry import Process, Registry, ReplicaRecord
from rollstream.util.aio import cancel, race
from rollstream.util.formatting import one_line
from rollstream.util.logs import redact

log = logging.getLogger(__name__)

_STABLE_AFTER = 60.0
"""Seconds after which the loss of an actor no longer counts towards `scheduler.max_restarts`."""


class ReplicaError(RollstreamError):
    """A replica cannot be kept alive, so the run cannot go on."""


@dataclass(eq=False)
class Replica(Generic[Api]):
    """A runner or an engine, with the actor that serves as it now."""

    actor: Handle[Api]
    restarts: int
    last_loss: str = ""
    """Why the replica's previous actor was lost, if this leader saw that."""
    state: Literal["starting", "up", "draining"] = "starting"
    heartbeat: Heartbeat | None = None
    self_test: bool = False
    """Whether the engine must answer a test request before it is up, since its predecessors served nothing."""
    worked: bool = False
    """Whether the actor has been given a lease."""
    waits_for_trainer: bool = False
    """Whether the engine may not load yet, since the trainer has its GPUs."""

    @property
    def id(self) -> ReplicaId:
        return self.actor.id.replica

    def process(self) -> Process:
        """Describe the replica for `status`."""
        last = self.heartbeat or Heartbeat("", 0, {})
        detail = last.detail | {"restarts": self.restarts} | ({"last_loss": self.last_loss} if self.last_loss else {})
        detail |= {"gpus": last.gpus} if last.gpus else {}
        detail |= {"waits_for": "trainer"} if self.waits_for_trainer else {}
        return Process(self.id.role, str(self.id), last.host, last.pid, self.state, detail)


class ReplicaListener(Protocol):
    """The actor manager's callbacks, through which the dispatcher puts replicas to work."""

    async def before_start(self, replica: Replica[Any]) -> None:
        """Wait until a replica's actor may start. The time does not count towards its `start_timeout`."""

    async def on_started(self, replica: Replica[Any]) -> None:
        """Prepare a replica whose actor has started or been adopted. It is `up` once this returns."""

    async def serve(self, replica: Replica[Any]) -> None:
        """Run for as long as the replica is up or draining. An error here counts as the loss of its actor."""

    async def is_idle(self, replica: Replica[Any]) -> bool:
        """Return whether a draining replica has no work left."""

    async def has_work(self) -> bool:
        """Return whether any task is in flight, and so may have sent a request to an engine."""

    async def on_stopped(self, actor: ActorId, loss: str | None) -> None:
        """Release what an actor held, now that it is dead. `loss` is the cause, if it crashed."""


class ActorManager:
    """Supervises each replica in a task of its own, for as long as one leader leads."""

    def __init__(
        self, config: Config, factory: Factory, registry: Registry, epoch: int, listener: ReplicaListener
    ) -> None:
        self._config, self._factory, self._registry, self._epoch = config, factory, registry, epoch
        self._listener = listener
        self._poll_interval = min(1.0, config.scheduler.heartbeat / 4)
        self._heartbeat_wait = min(4.0, config.scheduler.heartbeat / 4, config.scheduler.orphan_timeout / 4)
        self._records: dict[ReplicaId, ReplicaRecord] = {}
        self._wanted: Collection[ReplicaId] = ()
        self._supervising: dict[ReplicaId, asyncio.Task[None]] = {}
        self._failed: asyncio.Future[NoReturn] = asyncio.get_running_loop().create_future()
        self.replicas: dict[ReplicaId, Replica[Any]] = {}
        """The replicas that have an actor now."""
        self.came_up = asyncio.Event()
        """Set when a replica has started, so that a client that waits for it is told at once."""

    async def take_over(self, wanted: Collection[ReplicaId]) -> set[ActorId]:
        """Kill the actors that an earlier leader meant to kill, and adopt the rest, whose ids it returns."""
        alive = await self._factory.ids()
        self._records, current = await self._registry.replicas(), await self._registry.current_actors()
        await self._registry.check_epoch(self._epoch)
        # A runner that is no longer wanted is adopted too, so that it can finish its leases.
        kept = {a for a in alive if a in current and (a.replica in wanted or a.replica.role == "runner")}
        for actor_id in alive:
            if actor_id not in kept and (actor := await self._factory.find(actor_id)):
                await actor.kill()
        # Nothing is awaited from here on, so the caller has the ids before any supervising task acts.
        for actor_id in kept:
            self._start_supervising(actor_id.replica)
        self.want(wanted)
        return kept

    def want(self, wanted: Collection[ReplicaId]) -> None:
        """Keep these replicas alive from now on. Any other is drained and retired."""
        self._wanted = wanted
        for replica_id in wanted:
            if replica_id not in self._supervising:
                self._start_supervising(replica_id)

    def runners(self) -> list[Replica[RunnerApi]]:
        """List the runners that have an actor, including those that are still starting."""
        return [replica for replica in self.replicas.values() if replica.id.role == "runner"]

    def missing_runners(self) -> list[ReplicaId]:
        """List the wanted runners that have no actor, not even one that is still starting."""
        return [wanted for wanted in self._wanted if wanted.role == "runner" and wanted not in self.replicas]

    async def run(self) -> NoReturn:
        """Wait for an error that replacing an actor cannot mend, and raise it."""
        await self._failed

    async def stop(self) -> None:
        """Stop supervising. The actors live on, for the next leader to adopt."""
        await cancel(*self._supervising.values())

    def _start_supervising(self, replica_id: ReplicaId) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            del self._supervising[replica_id]
            if not task.cancelled() and (error := task.exception()) and not self._failed.done():
                self._failed.set_exception(error)

        self._supervising[replica_id] = asyncio.create_task(self._supervise(replica_id))
        self._supervising[replica_id].add_done_callback(ended)

    async def _supervise(self, replica_id: ReplicaId) -> None:
        """Run one actor after another as this replica, until it is retired or has failed too often."""
        record, failures, has_run = self._records.get(replica_id, ReplicaRecord(1)), 0, False
        record.retired, last_loss = False, ""
        await self._save(replica_id, record)
        while not record.retired:
            actor_id = ActorId(replica_id, record.incarnation)
            actor = await self._factory.find(actor_id)
            if not actor and record.started:
                # The actor died while no leader watched. Its successor needs a new id, since runners may still call
                # the old one, and would reach an engine that has not loaded its weights.
                record = ReplicaRecord(record.incarnation + 1, record.restarts)
                await self._save(replica_id, record)
                await self._listener.on_stopped(actor_id, loss=None)
                continue
            actor = actor or await self._factory.spawn(actor_id)
            has_run |= record.started  # It started under an earlier leader, so an error now is no failure to start.
            replica = self.replicas[replica_id] = Replica(actor, record.restarts, last_loss)
            replica.self_test = failures > 0 and replica_id.role == "engine"
            began, error = time.monotonic(), None
            try:
                await self._serve(replica, record)
            except FencedError:
                raise
            except RollstreamError as caught:
                error, last_loss = caught, one_line(redact(str(caught)), 300)
                log.warning("%s is lost: %s", actor_id, error)
            del self.replicas[replica_id]
            retired = replica_id not in self._wanted
            record = ReplicaRecord(record.incarnation + 1, record.restarts + bool(error), retired)
            await self._save(replica_id, record)
            await actor.kill()
            await self._listener.on_stopped(actor_id, last_loss if error else None)

            started = replica.state != "starting"
            has_run |= started
            if error and not has_run and not isinstance(error, ActorLostError):
                raise ReplicaError(f"{replica_id} could not start: {error}")
            # A crash under work may be a task's fault, which quarantine finds out, so it is not held against the actor.
            served = replica.worked or (replica.heartbeat and replica.heartbeat.detail.get("served"))
            if started and replica.self_test and not served:
                served = await self._listener.has_work()
            stable = started and (served or time.monotonic() - began > _STABLE_AFTER)
            failures = failures + 1 if error and not stable else 0
            if failures > self._config.scheduler.max_restarts:
                raise ReplicaError(f"{replica_id} was lost {failures} times in a row; the last time: {error}")
            await asyncio.sleep(min(30.0, 0.25 * 2**failures) if failures > 1 else 0)
        await self._registry.heartbeat([], [str(replica_id)])

    async def _save(self, replica_id: ReplicaId, record: ReplicaRecord) -> None:
        self._records[replica_id] = record
        await self._registry.set_replica(self._epoch, replica_id, record)

    async def _serve(self, replica: Replica[ActorApi], record: ReplicaRecord) -> None:
        """Take one actor from its start to the end of its draining. Raises if it is lost."""
        await race(self._start(replica), self._watch(replica, loaded=record.started))
        await race(self._listener.on_started(replica), self._watch(replica, loaded=True))
        if not record.started:
            record.started = True
            await self._save(replica.id, record)
        replica.state = "draining" if self._must_drain(replica) else "up"
        self.came_up.set()
        await race(self._watch(replica, loaded=True), self._until_drained(replica), self._listener.serve(replica))

    async def _start(self, replica: Replica[ActorApi]) -> None:
        section = self._config.runners if replica.id.role == "runner" else self._config.engines[replica.id.model]
        await self._listener.before_start(replica)
        try:
            async with asyncio.timeout(section.start_timeout):
                await replica.actor.remote.start()
                if replica.self_test:
                    await cast(EngineApi, replica.actor.remote).self_test()
                replica.heartbeat = await replica.actor.remote.heartbeat(0)
        except TimeoutError:
            raise RollstreamError(f"it was not ready after {section.start_timeout:g} s (start_timeout)") from None

    async def _watch(self, replica: Replica[ActorApi], loaded: bool) -> NoReturn:
        """Collect heartbeats. They have a deadline only once the actor is `loaded`, as loading can block its loop."""
        while True:
            heartbeat = replica.actor.remote.heartbeat(self._heartbeat_wait if replica.heartbeat else 0)
            replica.heartbeat = await (race(heartbeat, self._heartbeat_timeout()) if loaded else heartbeat)

    async def _until_drained(self, replica: Replica[ActorApi]) -> None:
        while True:
            await asyncio.sleep(self._poll_interval)
            if self._must_drain(replica):
                replica.state = "draining"
            if replica.state == "draining" and await self._listener.is_idle(replica):
                return

    def _must_drain(self, replica: Replica[ActorApi]) -> bool:
        return bool(replica.heartbeat and replica.heartbeat.leaving) or replica.id not in self._wanted

    async def _heartbeat_timeout(self) -> NoReturn:
        # The time is counted in short sleeps, so that a pause of this process is not blamed on the actor.
        limit = self._config.scheduler.heartbeat
        for _ in range(round((limit + self._heartbeat_wait) / self._poll_interval)):
            await asyncio.sleep(self._poll_interval)
        raise ActorLostError(f"it froze: no heartbeat for {limit:g} s")
