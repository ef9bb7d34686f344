"""Puts the fleet's members to work: tells runners of engines, squares their leases with Redis, and takes them back."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from rollstream.config import Config
from rollstream.config.root import POLICY
from rollstream.errors import RollstreamError
from rollstream.scheduler.actor_manager import Replica
from rollstream.scheduler.assigner import Assigner
from rollstream.scheduler.weight_sync import WeightSync
from rollstream.store import Store
from rollstream.util.aio import cancel, wait_for


class Dispatcher:
    def __init__(self, config: Config, store: Store, epoch: int, assigner: Assigner, wake: Callable[[], None]) -> None:
        self._config, self._store, self._epoch, self._assigner, self._wake = config, store, epoch, assigner, wake
        self.runners: dict[str, Replica] = {}
        self.engines: dict[str, Replica] = {}
        """Like `runners`, those that are up, by their actor's name."""
        self.expected: set[str] = set()
        """Actors that an earlier term left alive and this one has yet to adopt."""
        self.weights = WeightSync(config, store, epoch, lambda: self.expected)
        self._nudges: dict[str, asyncio.Event] = {}
        self._calls: set[asyncio.Task[None]] = set()

    async def joining(self, replica: Replica) -> None:
        if replica.role.model == POLICY:
            await self.weights.joining(replica)
        if replica.role.model is not None:
            return
        name = replica.actor.name
        held: dict[str, int] = await replica.actor.call("adopt", self._epoch)
        load = self._assigner.load_of(name)
        for token, job in load.jobs.items():
            self._assigner.progress(job, held.get(token, 0))
        self.send(replica, "stop", self._epoch, list(held.keys() - load.jobs.keys()))
        # Granted but never sent, or committed and then forgotten by a Redis that rolled back.
        if missing := [(job.seq, job.index, job.state) for token, job in load.jobs.items() if token not in held]:
            await self._store.leases.revoke(self._epoch, missing)

    async def employ(self, replica: Replica) -> None:
        name = replica.actor.name
        if replica.role.model is not None:
            self.engines[name] = replica
            self.expected.discard(name)
            self._nudge_runners()
            await asyncio.Future()
        self.runners[name], self._nudges[name] = replica, asyncio.Event()
        told, ready = None, False
        while True:
            engines = self._engines_for(replica)
            if not ready or engines != told or engines != _connected(replica):
                told, ready = engines, await replica.actor.call("use_engines", engines)
            load = self._assigner.load_of(name)
            if load.accepting != (accepting := ready and replica.state == "up"):
                load.accepting = accepting
                self._wake()
            await wait_for(self._nudges[name], 0.5)

    def _engines_for(self, runner: Replica) -> dict[str, list[str]]:
        """Those that are up, and those that it already calls which are about to be adopted."""
        return {
            model: sorted(
                {name for name, engine in self.engines.items() if engine.role.model == model}
                | (set(_connected(runner).get(model, ())) & self.expected)
            )
            for model in self._config.engines
        }

    def is_idle(self, replica: Replica) -> bool:
        load = self._assigner.loads.get(replica.actor.name)
        return not load or not (load.jobs or load.accepting)

    async def left(self, replica: Replica, crashed: bool) -> None:
        if replica.role.model is not None:
            self.weights.left(replica)
        await self.forget(replica.actor.name, crashed)

    async def forget(self, name: str, crashed: bool) -> None:
        self.expected.discard(name)
        for known in (self.engines, self.runners, self._nudges):
            known.pop(name, None)
        self._nudge_runners()
        for engine in self.engines.values():
            self.send(engine, "forget", [name])
        if revocations := self._assigner.lose(name, crashed=crashed):
            await self._store.leases.revoke(self._epoch, revocations)

    def send(self, replica: Replica, method: str, *args: Any) -> None:
        """Call without waiting. Where the call fails the actor is killed, so that its keeper puts things right."""

        async def see_through(call: Awaitable[Any]) -> None:
            try:
                await call
            except RollstreamError:
                with suppress(RollstreamError):
                    await self._store.registry.confirm(self._epoch)
                    await replica.actor.kill()

        task = asyncio.create_task(see_through(replica.actor.call(method, *args)))
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)

    def _nudge_runners(self) -> None:
        for nudge in self._nudges.values():
            nudge.set()

    async def stop(self) -> None:
        await cancel(*self._calls)


def _connected(runner: Replica) -> dict[str, list[str]]:
    return dict(runner.heartbeat.detail["engines"]) if runner.heartbeat else {}
