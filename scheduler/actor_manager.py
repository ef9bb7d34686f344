"""Keeps each post filled with a live actor: adopts or makes it, listens to its pulse, and replaces it.

Health is judged over Ray, not Redis, so an outage of Redis kills nothing.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn, Protocol

from rollstream.cluster.actors import Actor, ActorLostError, Factory, Heartbeat
from rollstream.config import Config
from rollstream.errors import FencedError, RollstreamError
from rollstream.store.registry import Process, Registry, ReplicaRecord
from rollstream.util.aio import cancel, race

log = logging.getLogger(__name__)

_PROVEN_AFTER = 60.0


class ReplicaError(RollstreamError):
    """A post cannot be filled, so the run cannot go on."""


@dataclass(frozen=True)
class Role:
    model: str | None
    """The engine of this model, or with None a runner."""
    index: int


@dataclass(eq=False)
class Replica:
    post: str
    role: Role
    actor: Actor
    restarts: int
    state: str = "starting"
    """Then `up`, and perhaps `draining`."""
    heartbeat: Heartbeat | None = None
    worked: bool = False
    """It has been given a lease."""

    def process(self) -> Process:
        host, pid, detail = (
            (self.heartbeat.host, self.heartbeat.pid, self.heartbeat.detail) if self.heartbeat else ("", 0, {})
        )
        role = "runner" if self.role.model is None else "engine"
        return Process(role, self.post, host, pid, self.state, detail | {"restarts": self.restarts})


class ReplicaListener(Protocol):
    """What the fleet's members are for."""

    async def joining(self, replica: Replica) -> None:
        """It has started. It is `up` once this returns."""

    async def employ(self, replica: Replica) -> None:
        """Runs for as long as it is up or draining. An error in it counts as the member's loss."""

    def is_idle(self, replica: Replica) -> bool: ...

    async def left(self, replica: Replica, crashed: bool) -> None:
        """It has been killed."""

    async def forget(self, name: str, crashed: bool) -> None:
        """The actor of this name is gone."""


class ActorManager:
    def __init__(
        self, config: Config, factory: Factory, registry: Registry, epoch: int, dispatcher: ReplicaListener
    ) -> None:
        self._config, self._factory, self._registry, self._epoch, self._listener = (
            config,
            factory,
            registry,
            epoch,
            dispatcher,
        )
        self._beat = min(1.0, config.scheduler.heartbeat / 4)
        self._heartbeat_wait = min(4.0, config.scheduler.heartbeat / 4, config.scheduler.orphan_timeout / 4)
        self._posts: dict[str, ReplicaRecord] = {}
        self._wanted: Mapping[str, Role] = {}
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._failed: asyncio.Future[NoReturn] = asyncio.get_running_loop().create_future()
        self.replicas: dict[str, Replica] = {}

    async def take_over(self, wanted: Mapping[str, Role]) -> set[str]:
        """Kill what an earlier leader meant to, and adopt the rest. Returns the names of the actors that may live."""
        there = await self._factory.names()
        self._posts = await self._registry.posts()
        current = {f"{name}.{post.incarnation}": name for name, post in self._posts.items() if not post.retired}
        await self._registry.confirm(self._epoch)
        kept: dict[str, str] = {}
        for name in there:
            post = current.get(name)
            if post and (post in wanted or not post.startswith("engine")):
                kept[name] = post
            elif actor := await self._factory.find(name):
                await actor.kill()
        # Nothing is awaited from here on, so the caller has the names before any keeper acts.
        for post in kept.values():
            self._hire(post, wanted.get(post, Role(None, 0)))
        self.want(wanted)
        return set(kept)

    def want(self, wanted: Mapping[str, Role]) -> None:
        """Fill these posts. Any other is drained and retired."""
        self._wanted = wanted
        for post in wanted.keys() - self._keepers.keys():
            self._hire(post, wanted[post])

    def vacancies(self) -> list[str]:
        """The runners' posts that have no actor, not even one that is still starting."""
        return [post for post, role in self._wanted.items() if role.model is None and post not in self.replicas]

    async def run(self) -> NoReturn:
        """Raises what a keeper could not mend."""
        await self._failed

    async def stop(self) -> None:
        """Stop keeping. The actors live on, for the next term."""
        await cancel(*self._keepers.values())

    def _hire(self, post: str, role: Role) -> None:
        def ended(keeper: asyncio.Task[None]) -> None:
            del self._keepers[post]
            if not keeper.cancelled() and (error := keeper.exception()) and not self._failed.done():
                self._failed.set_exception(error)

        self._keepers[post] = asyncio.create_task(self._keep(post, role))
        self._keepers[post].add_done_callback(ended)

    async def _keep(self, name: str, role: Role) -> None:
        post, failures, has_run = self._posts.get(name, ReplicaRecord(1)), 0, False
        post.retired = False
        await self._registry.set_post(self._epoch, name, post)
        while not post.retired:
            actor_name = f"{name}.{post.incarnation}"
            actor = await self._factory.find(actor_name)
            if not actor and post.started:
                # It died unseen. Runners may still know its name, and must not reach a new actor by it too early.
                post = self._posts[name] = ReplicaRecord(post.incarnation + 1, post.restarts)
                await self._registry.set_post(self._epoch, name, post)
                await self._listener.forget(actor_name, crashed=False)
                continue
            actor = actor or await self._factory.spawn(actor_name, role.model, role.index)
            has_run |= post.started  # Under an earlier leader, so an error now is not one of starting.
            replica = self.replicas[name] = Replica(name, role, actor, post.restarts)
            began, error = time.monotonic(), None
            try:
                await self._serve(replica, post)
            except FencedError:
                raise
            except RollstreamError as caught:
                error = caught
                log.warning("%s is lost: %s", actor.name, error)
            del self.replicas[name]
            post = self._posts[name] = ReplicaRecord(
                post.incarnation + 1, post.restarts + bool(error), name not in self._wanted
            )
            await self._registry.set_post(self._epoch, name, post)
            await actor.kill()
            await self._listener.left(replica, crashed=error is not None)

            started = replica.state != "starting"
            has_run |= started
            if error and not has_run and not isinstance(error, ActorLostError):
                raise ReplicaError(f"{name} could not start: {error}")
            # A runner's crash under work is for the quarantine to explain. Other losses count until one has served.
            served = replica.worked or (replica.heartbeat and replica.heartbeat.detail.get("served"))
            proven = started and (served or time.monotonic() - began > _PROVEN_AFTER)
            failures = failures + 1 if error and not proven else 0
            if failures > self._config.scheduler.max_restarts:
                raise ReplicaError(f"{name} was lost {failures} times in a row; the last time: {error}")
            await asyncio.sleep(min(30.0, 0.25 * 2**failures) if failures > 1 else 0)
        await self._registry.heartbeat([], [name])

    async def _serve(self, replica: Replica, post: ReplicaRecord) -> None:
        """Returns once the member has drained, and raises if it is lost."""
        await race(self._start(replica), self._keep_company(replica, post.started))
        await race(self._listener.joining(replica), self._keep_company(replica, loaded=True))
        if not post.started:
            post.started = True
            await self._registry.set_post(self._epoch, replica.post, post)
        replica.state = "draining" if self._must_drain(replica) else "up"
        await race(self._keep_company(replica, loaded=True), self._drained(replica), self._listener.employ(replica))

    async def _start(self, replica: Replica) -> None:
        model = replica.role.model
        limit = (self._config.runners if model is None else self._config.engines[model]).start_timeout
        try:
            async with asyncio.timeout(limit):
                await replica.actor.call("start")
                replica.heartbeat = await replica.actor.call("heartbeat", 0)
        except TimeoutError:
            raise RollstreamError(f"it was not ready after {limit:g} s (start_timeout)") from None

    async def _keep_company(self, replica: Replica, loaded: bool) -> None:
        """Loading may block the actor's loop for long, so these pulses have a deadline only where that is over."""
        while True:
            heartbeat = replica.actor.call("heartbeat", self._heartbeat_wait if replica.heartbeat else 0)
            replica.heartbeat = await (race(heartbeat, self._silence()) if loaded else heartbeat)

    async def _drained(self, replica: Replica) -> None:
        while True:
            await asyncio.sleep(self._beat)
            if self._must_drain(replica):
                replica.state = "draining"
            if replica.state == "draining" and self._listener.is_idle(replica):
                return

    def _must_drain(self, replica: Replica) -> bool:
        return bool(replica.heartbeat and replica.heartbeat.leaving) or replica.post not in self._wanted

    async def _silence(self) -> NoReturn:
        # Counted in short sleeps, so that a pause of this process is not taken for the actor's.
        heartbeat = self._config.scheduler.heartbeat
        for _ in range(round((heartbeat + self._heartbeat_wait) / self._beat)):
            await asyncio.sleep(self._beat)
        raise ActorLostError(f"it froze: no heartbeat for {heartbeat:g} s")
