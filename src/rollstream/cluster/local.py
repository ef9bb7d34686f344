"""Actors as plain objects on this event loop, for `rollstream debug` and for tests of logic."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from rollstream.cluster.actors import ActorLostError, Supervised


class LocalActor:
    def __init__(self, name: str, target: Supervised) -> None:
        self.name, self.target, self.alive = name, target, True
        self._calls: set[asyncio.Task[Any]] = set()

    def call(self, method: str, *args: Any) -> Awaitable[Any]:
        reply: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

        def answer(task: asyncio.Task[Any]) -> None:
            self._calls.discard(task)
            error = ActorLostError(f"{self.name} was killed") if task.cancelled() else task.exception()
            if not reply.done():
                reply.set_exception(error) if error else reply.set_result(task.result())

        task = asyncio.create_task(getattr(self.target, method)(*args))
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
    def __init__(self, build: Callable[[str, str | None, "LocalActors"], Supervised]) -> None:
        self._build = build
        self.actors: dict[str, LocalActor] = {}

    async def spawn(self, name: str, model: str | None, index: int) -> LocalActor:
        self.actors[name] = LocalActor(name, self._build(name, model, self))
        return self.actors[name]

    async def find(self, name: str) -> LocalActor | None:
        actor = self.actors.get(name)
        return actor if actor and actor.alive else None

    async def names(self) -> list[str]:
        return [name for name, actor in self.actors.items() if actor.alive]

    async def close(self) -> None:
        for actor in list(self.actors.values()):
            await actor.kill()
