"""Actors as plain objects on this event loop, for `rollstream debug` and for tests of logic."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from rollstream.cluster.actors import Supervised
from rollstream.cluster.handles import ActorLostError, Handle
from rollstream.cluster.ids import ActorId


class LocalActor(Handle[Any]):
    """A handle of an object on this event loop. Killing it cancels its calls and closes it."""

    def __init__(self, actor_id: ActorId, target: Supervised) -> None:
        super().__init__(actor_id)
        self.target, self.alive = target, True
        self._calls: set[asyncio.Task[Any]] = set()

    def _send(self, method: str, /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
        reply: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

        def answer(task: asyncio.Task[Any]) -> None:
            self._calls.discard(task)
            error = ActorLostError(f"{self.id} was killed") if task.cancelled() else task.exception()
            if not reply.done():
                reply.set_exception(error) if error else reply.set_result(task.result())

        task = asyncio.create_task(getattr(self.target, method)(*args, **kwargs))
        self._calls.add(task)
        task.add_done_callback(answer)
        if not self.alive:
            task.cancel()
        return reply

    async def kill(self) -> None:
        if self.alive:
            self.alive = False
            for task in self._calls:
                task.cancel()
            await self.target.close()


class LocalActors:
    """A `Factory` of local actors."""

    def __init__(self, build: Callable[[ActorId, "LocalActors"], Supervised]) -> None:
        self._build = build
        self.actors: dict[ActorId, LocalActor] = {}

    async def spawn(self, actor_id: ActorId) -> LocalActor:
        self.actors[actor_id] = LocalActor(actor_id, self._build(actor_id, self))
        return self.actors[actor_id]

    async def find(self, actor_id: ActorId) -> LocalActor | None:
        actor = self.actors.get(actor_id)
        return actor if actor and actor.alive else None

    async def ids(self) -> list[ActorId]:
        return [actor.id for actor in self.actors.values() if actor.alive]

    async def close(self) -> None:
        for actor in list(self.actors.values()):
            await actor.kill()
