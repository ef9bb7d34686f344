"""What the scheduler can call on every actor and on a runner. An engine's methods are `engines.protocol.EngineApi`."""

import asyncio
import os
import socket
import time
from abc import abstractmethod
from collections.abc import Awaitable, Collection, Mapping, Sequence
from typing import Any, Protocol

import msgspec

from rollstream.cluster.ids import ActorId
from rollstream.wire.calls import Answer, Call
from rollstream.wire.leases import EngineCrash, Lease

_POLL_INTERVAL = 1.0


class Heartbeat(msgspec.Struct):
    """An actor's sign of life. It comes from the actor's event loop, so a blocked loop sends none."""

    host: str
    pid: int
    detail: dict[str, Any]
    """The actor's live state, as `status` shows it."""
    leaving: bool = False
    """Whether the actor asks to be drained and replaced."""
    engine_crashes: dict[str, EngineCrash] = {}
    """By token, a runner's attempts that are suspected of an engine's death, and wait to be stopped."""
    unopened: list[str] = []
    """The tokens of a runner's attempts whose running samples all wait for an agent to open them."""
    gpus: dict[str, float] = {}
    """The actor's share of each of its GPUs, by UUID."""


class ActorApi(Protocol):
    """The methods that runners and engines share."""

    def start(self) -> Awaitable[None]:
        """Load the user's code or the model. A second call waits for the first."""

    def heartbeat(self, wait: float) -> Awaitable[Heartbeat]:
        """Answer after `wait` seconds, or sooner if the actor's state changes.

        The scheduler always has one such call open, so it learns of a death at once.
        """


class RunnerApi(ActorApi, Protocol):
    """The methods of a runner. It ignores a call whose `epoch` is older than that of the leader which adopted it."""

    def adopt(self, epoch: int) -> Awaitable[dict[str, int]]:
        """Obey this leader from now on. Returns the tokens of the leases held, with the samples that each has left."""

    def use_engines(self, engines: Mapping[str, Collection[ActorId]]) -> Awaitable[bool]:
        """Call these engines of each model from now on. Returns whether the runner can take work."""

    def assign(self, epoch: int, leases: Sequence[Lease]) -> Awaitable[None]:
        """Queue an attempt for each lease."""

    def stop(self, epoch: int, tokens: Sequence[str]) -> Awaitable[None]:
        """End these attempts now. Each commits what has finished, which Redis takes only if its lease is current."""

    def drain(self) -> Awaitable[None]:
        """Save all running work now, and from now on without the usual delay, since the runner may be killed soon."""

    def answer(self, call: Call) -> Awaitable[Answer]:
        """Run one of the functions that the config lists under `runners.calls`."""


class Supervised(ActorApi):
    """The base class of the object inside an actor. It answers the scheduler's heartbeats."""

    def __init__(self) -> None:
        self.last_heartbeat = time.monotonic()
        self.leaving = False
        self.gpus: dict[str, float] = {}
        self._answered: Heartbeat | None = None

    async def heartbeat(self, wait: float) -> Heartbeat:
        self.last_heartbeat, known = time.monotonic(), self._answered
        while True:
            await asyncio.sleep(min(wait, _POLL_INTERVAL))
            heartbeat = self.describe()
            if (wait := wait - _POLL_INTERVAL) <= 0 or heartbeat != known:
                self._answered = heartbeat
                return heartbeat

    def describe(self) -> Heartbeat:
        return Heartbeat(socket.gethostname(), os.getpid(), self.report(), self.leaving, gpus=self.gpus)

    @abstractmethod
    def report(self) -> dict[str, Any]:
        """Return live state for `status`. Raises if the actor can no longer do its job."""

    @abstractmethod
    async def close(self) -> None: ...
