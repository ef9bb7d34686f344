"""Keeps each post filled with a live actor: adopts or makes it, listens to its pulse, and replaces it.

Health is judged over Ray, not Redis, so an outage of Redis kills nothing.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn, Protocol

from rollstream.cluster.actors import Actor, ActorLostError, Factory, Pulse
from rollstream.config import Config
from rollstream.errors import FencedError, RollstreamError
from rollstream.store.registry import Post, Process, Registry
from rollstream.util.aio import cancel, race

log = logging.getLogger(__name__)

_PROVEN_AFTER = 60.0


class FleetError(RollstreamError):
    """A post cannot be filled, so the run cannot go on."""


@dataclass(frozen=True)
class Role:
    model: str | None
    """The engine of this model, or with None a runner."""
    index: int


@dataclass(eq=False)
class Member:
    post: str
    role: Role
    actor: Actor
    restarts: int
    state: str = "starting"
    """Then `up`, and perhaps `draining`."""
    pulse: Pulse | None = None
    worked: bool = False
    """It has been given a lease."""

    def process(self) -> Process:
        host, pid, detail = (self.pulse.host, self.pulse.pid, self.pulse.detail) if self.pulse else ("", 0, {})
        role = "runner" if self.role.model is None else "engine"
        return Process(role, self.post, host, pid, self.state, detail | {"restarts": self.restarts})


class Crew(Protocol):
    """What the fleet's members are for."""

    async def joining(self, member: Member) -> None:
        """It has started. It is `up` once this returns."""

    async def employ(self, member: Member) -> None:
        """Runs for as long as it is up or draining. An error in it counts as the member's loss."""

    def is_idle(self, member: Member) -> bool: ...

    async def left(self, member: Member, crashed: bool) -> None:
        """It has been killed."""

    async def forget(self, name: str, crashed: bool) -> None:
        """The actor of this name is gone."""


class Fleet:
    def __init__(self, config: Config, factory: Factory, registry: Registry, epoch: int, crew: Crew) -> None:
        self._config, self._factory, self._registry, self._epoch, self._crew = config, factory, registry, epoch, crew
        self._beat = min(1.0, config.scheduler.heartbeat / 4)
        self._pulse_wait = min(4.0, config.scheduler.heartbeat / 4, config.scheduler.orphan_timeout / 4)
        self._posts: dict[str, Post] = {}
        self._wanted: Mapping[str, Role] = {}
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._failed: asyncio.Future[NoReturn] = asyncio.get_running_loop().create_future()
        self.members: dict[str, Member] = {}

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
        return [post for post, role in self._wanted.items() if role.model is None and post not in self.members]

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
        post, failures, has_run = self._posts.get(name, Post(1)), 0, False
        post.retired = False
        await self._registry.set_post(self._epoch, name, post)
        while not post.retired:
            actor_name = f"{name}.{post.incarnation}"
            actor = await self._factory.find(actor_name)
            if not actor and post.started:
                # It died unseen. Runners may still know its name, and must not reach a new actor by it too early.
                post = self._posts[name] = Post(post.incarnation + 1, post.restarts)
                await self._registry.set_post(self._epoch, name, post)
                await self._crew.forget(actor_name, crashed=False)
                continue
            actor = actor or await self._factory.spawn(actor_name, role.model, role.index)
            has_run |= post.started  # Under an earlier leader, so an error now is not one of starting.
            member = self.members[name] = Member(name, role, actor, post.restarts)
            began, error = time.monotonic(), None
            try:
                await self._serve(member, post)
            except FencedError:
                raise
            except RollstreamError as caught:
                error = caught
                log.warning("%s is lost: %s", actor.name, error)
            del self.members[name]
            post = self._posts[name] = Post(post.incarnation + 1, post.restarts + bool(error), name not in self._wanted)
            await self._registry.set_post(self._epoch, name, post)
            await actor.kill()
            await self._crew.left(member, crashed=error is not None)

            started = member.state != "starting"
            has_run |= started
            if error and not has_run and not isinstance(error, ActorLostError):
                raise FleetError(f"{name} could not start: {error}")
            # A runner's crash under work is for the quarantine to explain. Other losses count until one has served.
            served = member.worked or (member.pulse and member.pulse.detail.get("served"))
            proven = started and (served or time.monotonic() - began > _PROVEN_AFTER)
            failures = failures + 1 if error and not proven else 0
            if failures > self._config.scheduler.max_restarts:
                raise FleetError(f"{name} was lost {failures} times in a row; the last time: {error}")
            await asyncio.sleep(min(30.0, 0.25 * 2**failures) if failures > 1 else 0)
        await self._registry.beat([], [name])

    async def _serve(self, member: Member, post: Post) -> None:
        """Returns once the member has drained, and raises if it is lost."""
        await race(self._start(member), self._keep_company(member, post.started))
        await race(self._crew.joining(member), self._keep_company(member, loaded=True))
        if not post.started:
            post.started = True
            await self._registry.set_post(self._epoch, member.post, post)
        member.state = "draining" if self._must_drain(member) else "up"
        await race(self._keep_company(member, loaded=True), self._drained(member), self._crew.employ(member))

    async def _start(self, member: Member) -> None:
        model = member.role.model
        limit = (self._config.runners if model is None else self._config.engines[model]).start_timeout
        try:
            async with asyncio.timeout(limit):
                await member.actor.call("start")
                member.pulse = await member.actor.call("pulse", 0)
        except TimeoutError:
            raise RollstreamError(f"it was not ready after {limit:g} s (start_timeout)") from None

    async def _keep_company(self, member: Member, loaded: bool) -> None:
        """Loading may block the actor's loop for long, so these pulses have a deadline only where that is over."""
        while True:
            pulse = member.actor.call("pulse", self._pulse_wait if member.pulse else 0)
            member.pulse = await (race(pulse, self._silence()) if loaded else pulse)

    async def _drained(self, member: Member) -> None:
        while True:
            await asyncio.sleep(self._beat)
            if self._must_drain(member):
                member.state = "draining"
            if member.state == "draining" and self._crew.is_idle(member):
                return

    def _must_drain(self, member: Member) -> bool:
        return bool(member.pulse and member.pulse.leaving) or member.post not in self._wanted

    async def _silence(self) -> NoReturn:
        # Counted in short sleeps, so that a pause of this process is not taken for the actor's.
        heartbeat = self._config.scheduler.heartbeat
        for _ in range(round((heartbeat + self._pulse_wait) / self._beat)):
            await asyncio.sleep(self._beat)
        raise ActorLostError(f"it froze: no heartbeat for {heartbeat:g} s")
