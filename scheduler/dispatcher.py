"""Puts the fleet's members to work: tells runners of engines, squares their leases with Redis, and takes them back."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from rollstream.config import Config
from rollstream.config.root import POLICY
from rollstream.errors import RollstreamError
from rollstream.scheduler.actor_manager import Member
from rollstream.scheduler.assigner import Policy
from rollstream.scheduler.weight_sync import WeightSync
from rollstream.store import Store
from rollstream.util.aio import cancel, wait_for


class Crew:
    def __init__(self, config: Config, store: Store, epoch: int, policy: Policy, wake: Callable[[], None]) -> None:
        self._config, self._store, self._epoch, self._policy, self._wake = config, store, epoch, policy, wake
        self.runners: dict[str, Member] = {}
        self.engines: dict[str, Member] = {}
        """Like `runners`, those that are up, by their actor's name."""
        self.expected: set[str] = set()
        """Actors that an earlier term left alive and this one has yet to adopt."""
        self.weights = WeightSync(config, store, epoch, lambda: self.expected)
        self._nudges: dict[str, asyncio.Event] = {}
        self._calls: set[asyncio.Task[None]] = set()

    async def joining(self, member: Member) -> None:
        if member.role.model == POLICY:
            await self.weights.joining(member)
        if member.role.model is not None:
            return
        name = member.actor.name
        held: dict[str, int] = await member.actor.call("adopt", self._epoch)
        bench = self._policy.bench(name)
        for token, job in bench.jobs.items():
            self._policy.progress(job, held.get(token, 0))
        self.send(member, "stop", self._epoch, list(held.keys() - bench.jobs.keys()))
        # Granted but never sent, or committed and then forgotten by a Redis that rolled back.
        if missing := [(job.seq, job.index, job.state) for token, job in bench.jobs.items() if token not in held]:
            await self._store.leases.revoke(self._epoch, missing)

    async def employ(self, member: Member) -> None:
        name = member.actor.name
        if member.role.model is not None:
            self.engines[name] = member
            self.expected.discard(name)
            self._nudge_runners()
            await asyncio.Future()
        self.runners[name], self._nudges[name] = member, asyncio.Event()
        told, ready = None, False
        while True:
            engines = self._engines_for(member)
            if not ready or engines != told or engines != _connected(member):
                told, ready = engines, await member.actor.call("use_engines", engines)
            bench = self._policy.bench(name)
            if bench.accepting != (accepting := ready and member.state == "up"):
                bench.accepting = accepting
                self._wake()
            await wait_for(self._nudges[name], 0.5)

    def _engines_for(self, runner: Member) -> dict[str, list[str]]:
        """Those that are up, and those that it already calls which are about to be adopted."""
        return {
            model: sorted(
                {name for name, engine in self.engines.items() if engine.role.model == model}
                | (set(_connected(runner).get(model, ())) & self.expected)
            )
            for model in self._config.engines
        }

    def is_idle(self, member: Member) -> bool:
        bench = self._policy.benches.get(member.actor.name)
        return not bench or not (bench.jobs or bench.accepting)

    async def left(self, member: Member, crashed: bool) -> None:
        if member.role.model is not None:
            self.weights.left(member)
        await self.forget(member.actor.name, crashed)

    async def forget(self, name: str, crashed: bool) -> None:
        self.expected.discard(name)
        for known in (self.engines, self.runners, self._nudges):
            known.pop(name, None)
        self._nudge_runners()
        for engine in self.engines.values():
            self.send(engine, "forget", [name])
        if revocations := self._policy.lose(name, crashed=crashed):
            await self._store.leases.revoke(self._epoch, revocations)

    def send(self, member: Member, method: str, *args: Any) -> None:
        """Call without waiting. Where the call fails the actor is killed, so that its keeper puts things right."""

        async def see_through(call: Awaitable[Any]) -> None:
            try:
                await call
            except RollstreamError:
                with suppress(RollstreamError):
                    await self._store.registry.confirm(self._epoch)
                    await member.actor.kill()

        task = asyncio.create_task(see_through(member.actor.call(method, *args)))
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)

    def _nudge_runners(self) -> None:
        for nudge in self._nudges.values():
            nudge.set()

    async def stop(self) -> None:
        await cancel(*self._calls)


def _connected(runner: Member) -> dict[str, list[str]]:
    return dict(runner.pulse.detail["engines"]) if runner.pulse else {}
