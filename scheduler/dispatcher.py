"""The dispatcher sends runners their leases and their engines, and takes back the leases of a runner that is lost."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

from rollstream.cluster.actors import ActorApi, RunnerApi
from rollstream.cluster.handles import Handle
from rollstream.cluster.ids import ActorId, ReplicaId
from rollstream.config import Config
from rollstream.config.root import POLICY
from rollstream.engines.isolation import isolated_name
from rollstream.engines.protocol import EngineApi
from rollstream.errors import RollstreamError
from rollstream.scheduler import retries
from rollstream.scheduler.actor_manager import Replica, ReplicaListener
from rollstream.scheduler.assigner import Assigner
from rollstream.scheduler.weight_sync import WeightSync
from rollstream.store import Store
from rollstream.store.tasks.cleanups import Cleanups
from rollstream.util.aio import cancel, wait_for
from rollstream.util.formatting import counted, one_line
from rollstream.util.logs import redact
from rollstream.wire.leases import EngineCrash, Lease

log = logging.getLogger(__name__)

_POLL_INTERVAL = 0.5


class Dispatcher(ReplicaListener):
    """Carries out the assigner's decisions on the actors that the actor manager keeps alive."""

    def __init__(self, config: Config, store: Store, epoch: int, assigner: Assigner, wake: Callable[[], None]) -> None:
        """`wake` is called when a runner starts or stops accepting work."""
        self._config, self._store, self._epoch, self._assigner, self._wake = config, store, epoch, assigner, wake
        self.runners: dict[ActorId, Replica[RunnerApi]] = {}
        """The runners that are up or draining."""
        self.engines: dict[ActorId, Replica[EngineApi]] = {}
        """The engines that runners may call."""
        self.unadopted: set[ActorId] = set()
        """The actors that an earlier leader left alive and this one has yet to adopt."""
        self.weights = WeightSync(config, store, epoch, lambda: self.unadopted)
        self._connections: dict[ActorId, Handle[RunnerApi]] = {}
        """The handles on which runners get their leases. Stops take the same, so that none overtakes its lease."""
        self._engines_changed: dict[ActorId, asyncio.Event] = {}
        self._losses: dict[ReplicaId, tuple[ActorId, str]] = {}
        """The last actor that each engine lost, with the cause."""
        self._draining: set[ActorId] = set()
        self._calls: set[asyncio.Task[None]] = set()

    def assign(self, runner: Replica[RunnerApi], leases: Sequence[Lease]) -> None:
        """Send a runner leases that Redis has recorded."""
        runner.worked = True
        self._send(runner, self._remote(runner).assign(self._epoch, leases))

    def stop_attempts(self, runner: Replica[RunnerApi], tokens: Sequence[str]) -> None:
        self._send(runner, self._remote(runner).stop(self._epoch, tokens))

    def _remote(self, runner: Replica[RunnerApi]) -> RunnerApi:
        return self._connections.get(runner.actor.id, runner.actor).remote

    def announce_drain(self, wanted: Collection[ReplicaId]) -> None:
        """Tell each runner that is no longer wanted to save its work, without waiting for its next heartbeat."""
        for actor, runner in self.runners.items():
            if actor not in self._draining and runner.id not in wanted and not runner.id.quarantine:
                self._draining.add(actor)
                self._send(runner, runner.actor.remote.drain())

    async def before_start(self, replica: Replica[Any]) -> None:
        if replica.id.model == POLICY:
            await self.weights.await_free_gpus(replica)

    async def on_started(self, replica: Replica[Any]) -> None:
        if replica.id.role == "runner":
            await self._adopt(replica)
        elif replica.id.model == POLICY:
            await self.weights.add(replica)

    async def serve(self, replica: Replica[Any]) -> None:
        await (self._serve_runner(replica) if replica.id.role == "runner" else self._serve_engine(replica))

    async def is_idle(self, replica: Replica[Any]) -> bool:
        if (load := self._assigner.loads.get(replica.actor.id)) and (load.jobs or load.accepting):
            return False
        cleanups = Cleanups(self._store.client)
        return not self._config.episode_cleanup or replica.actor.id not in await cleanups.episode_owners()

    async def has_work(self) -> bool:
        ledger = await self._store.ledger()
        return bool(ledger.running or ledger.scoring)

    async def on_stopped(self, actor: ActorId, loss: str | None) -> None:
        if actor.replica.role == "engine":
            self._losses[actor.replica] = actor, loss or ""
            self.weights.remove(actor)
        self.unadopted.discard(actor)
        self._draining.discard(actor)
        for known in (self.engines, self.runners, self._engines_changed):
            known.pop(actor, None)
        if connection := self._connections.pop(actor, None):
            connection.disconnect()
        self._announce_engines()
        for engine in self.engines.values():
            self._send(engine, engine.actor.remote.forget([str(actor), isolated_name(str(actor))]))
        if revocations := self._assigner.remove_runner(actor, crashed=loss is not None):
            await self._store.leases.revoke(self._epoch, revocations)

    async def stop(self) -> None:
        try:
            await cancel(*self._calls)
        finally:
            for connection in self._connections.values():
                connection.disconnect()

    async def _adopt(self, runner: Replica[RunnerApi]) -> None:
        """Reconcile the leases that a runner holds with those that Redis has on record for it."""
        held = await runner.actor.remote.adopt(self._epoch)
        load = self._assigner.load_of(runner.actor.id)
        for token, job in load.jobs.items():
            self._assigner.progress(job, held.get(token, 0))
        self.stop_attempts(runner, list(held.keys() - load.jobs.keys()))
        # These leases were granted but never sent, or committed and then forgotten by a Redis that rolled back.
        if missing := [(job.seq, job.index, job.state) for token, job in load.jobs.items() if token not in held]:
            await self._store.leases.revoke(self._epoch, missing)

    async def _serve_engine(self, engine: Replica[EngineApi]) -> None:
        self.engines[engine.actor.id] = engine
        self.unadopted.discard(engine.actor.id)
        self._announce_engines()
        await asyncio.Future()

    async def _serve_runner(self, runner: Replica[RunnerApi]) -> None:
        """Keep a runner connected to the current engines, and tell the assigner whether it can take work."""
        actor = runner.actor
        self.runners[actor.id], self._engines_changed[actor.id] = runner, asyncio.Event()
        self._connections[actor.id] = await actor.connect()
        told, ready = None, False
        while True:
            engines = self._engines_for(runner)
            if not ready or engines != told or engines != _connected(runner):
                told, ready = engines, await actor.remote.use_engines(engines)
            if self._assigner.load_of(actor.id).accepting != (accepting := ready and runner.state == "up"):
                self._assigner.set_accepting(actor.id, accepting)
                self._wake()
            await self._revoke_suspects(runner)
            if runner.state == "draining" or runner.id.quarantine:
                await self._revoke_unopened(runner)
            await wait_for(self._engines_changed[actor.id], _POLL_INTERVAL)

    async def _revoke_suspects(self, runner: Replica[RunnerApi]) -> None:
        """Take back the leases that a runner suspects of an engine's death, and count that crash against them."""
        jobs = self._assigner.load_of(runner.actor.id).jobs
        crashes = runner.heartbeat.engine_crashes if runner.heartbeat else {}
        revocations = []
        for token, crash in crashes.items():
            if job := jobs.get(token):
                state = retries.after_engine_crash(job.state, crash.isolated, self._describe_loss(crash))
                revocations.append((job.seq, job.index, state))
        if revocations:
            log.warning("quarantining %s that ran when an engine died", counted(len(revocations), "slice"))
            await self._store.leases.revoke(self._epoch, revocations)
        if crashes:
            self.stop_attempts(runner, list(crashes))

    async def _revoke_unopened(self, runner: Replica[RunnerApi]) -> None:
        """Take back the leases that only wait for an agent, which would hold up a drain or quarantine for ever."""
        jobs = self._assigner.load_of(runner.actor.id).jobs
        tokens = runner.heartbeat.unopened if runner.heartbeat else []
        if unopened := [job for token in tokens if (job := jobs.get(token))]:
            await self._store.leases.revoke(self._epoch, [(j.seq, j.index, retries.cleared(j.state)) for j in unopened])
            self.stop_attempts(runner, tokens)

    def _describe_loss(self, crash: EngineCrash) -> str:
        """Name the engine and the cause, which for a hang only the scheduler knows."""
        engine = ActorId.parse(crash.engine)
        lost, cause = self._losses.get(engine.replica, (None, ""))
        cause = (lost == engine and cause) or one_line(redact(crash.cause), 300)
        return cause if cause.startswith(crash.engine) else f"{engine}: {cause or 'it is gone'}"

    def _engines_for(self, runner: Replica[RunnerApi]) -> dict[str, set[ActorId]]:
        """Return each model's engines that are up, and those that the runner calls already and await adoption."""
        usable = self.engines.keys() | (self.unadopted & set().union(*_connected(runner).values()))
        return {model: {engine for engine in usable if engine.replica.model == model} for model in self._config.engines}

    def _announce_engines(self) -> None:
        for changed in self._engines_changed.values():
            changed.set()

    def _send(self, replica: Replica[ActorApi], call: Awaitable[None]) -> None:
        """Await a call in the background. If it fails the actor is killed, and the actor manager replaces it."""

        async def await_or_kill() -> None:
            try:
                await call
            except RollstreamError:
                with suppress(RollstreamError):
                    await self._store.registry.check_epoch(self._epoch)
                    await replica.actor.kill()

        task = asyncio.create_task(await_or_kill())
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)


def _connected(runner: Replica[RunnerApi]) -> dict[str, set[ActorId]]:
    """Return each model's engines that the runner was connected to at its last heartbeat."""
    reported = runner.heartbeat.detail["engines"] if runner.heartbeat else {}
    return {model: set(map(ActorId.parse, names)) for model, names in reported.items()}
