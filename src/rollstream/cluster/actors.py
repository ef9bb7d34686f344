"""What the scheduler and the runners need of actors, with no word of Ray."""

import asyncio
import os
import socket
import time
from collections.abc import Awaitable
from typing import Any, Protocol

import msgspec

from rollstream.errors import RollstreamError

_LOOK_EVERY = 1.0


class ActorLostError(RollstreamError):
    """The actor's process is gone, or cannot be reached."""


class Actor(Protocol):
    name: str

    def call(self, method: str, *args: Any) -> Awaitable[Any]:
        """Send the call now. Awaiting it gives the method's result, its own exception, or ActorLostError."""

    async def kill(self) -> None: ...


class Directory(Protocol):
    async def find(self, name: str) -> Actor | None: ...


class Factory(Directory, Protocol):
    async def spawn(self, name: str, model: str | None, index: int) -> Actor:
        """Make the engine of `model`, or with None a runner. It does nothing until `start` is called on it."""

    async def names(self) -> list[str]:
        """Every actor of this run."""


class Heartbeat(msgspec.Struct):
    """An actor's sign of life. It comes from its event loop, so a blocked loop sends none."""

    host: str
    pid: int
    detail: dict[str, Any]
    leaving: bool = False
    """It takes no more work and wants to be replaced once what it has is done."""


class Supervised:
    """The part of an actor that answers the scheduler's pulses."""

    def __init__(self) -> None:
        self.last_heartbeat = time.monotonic()
        self.leaving = False
        self._answered: Heartbeat | None = None

    async def heartbeat(self, wait: float) -> Heartbeat:
        """Answer after `wait` seconds, or sooner with news. A call is always open, so a death is known at once."""
        self.last_heartbeat, known = time.monotonic(), self._answered
        while True:
            await asyncio.sleep(min(wait, _LOOK_EVERY))
            heartbeat = Heartbeat(socket.gethostname(), os.getpid(), self.report(), self.leaving)
            if (wait := wait - _LOOK_EVERY) <= 0 or heartbeat != known:
                self._answered = heartbeat
                return heartbeat

    def report(self) -> dict[str, Any]:
        """Live state for `status`. Raises if the actor can no longer do its job."""
        raise NotImplementedError

    async def start(self) -> None:
        """Get ready. A second call waits for the first."""
        raise NotImplementedError

    async def close(self) -> None:
        raise NotImplementedError
