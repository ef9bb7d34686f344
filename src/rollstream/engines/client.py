"""Calls the engines of one model. A request whose engine dies goes on with another."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from rollstream.cluster.handles import ActorLostError, Directory, Handle
from rollstream.cluster.ids import ActorId
from rollstream.engines.host import EngineDiedError
from rollstream.engines.protocol import Completion, EngineApi, EngineInfo, Request
from rollstream.rendering.tokenizer import Tokenizer, load_tokenizer
from rollstream.wire import Floats, Ids

Q = TypeVar("Q")
A = TypeVar("A")

# A request that is there each time an engine dies is likely the cause, and must not go round for ever.
_MOST_DEATHS = 5
# With more requests than this on a line, it leaves this many seconds between calls. Set by the `long_tail` benchmark.
_BATCHING_ABOVE, _BATCHING_DELAY = 256, 0.008


@dataclass(slots=True)
class Affinity:
    """Keeps related requests on one engine, which has their prefix cached."""

    engine: ActorId | None = None


class _EngineChannel:
    """The traffic to one engine: what was asked for in one turn of the event loop travels as one call."""

    def __init__(self, actor: Handle[EngineApi], caller: str, changed: Callable[[], None]) -> None:
        self.actor, self._caller, self._changed = actor, caller, changed
        self.open, self.paused = True, False
        self.waiting: dict[int, asyncio.Future[Completion]] = {}
        self.sent = asyncio.Event()
        self.sent.set()
        self._numbers = itertools.count()
        self._requests: list[tuple[int, Request]] = []
        self._aborts: list[int] = []
        self._due = asyncio.Event()
        self._loops = [asyncio.create_task(self._send()), asyncio.create_task(self._receive())]
        for loop in self._loops:
            loop.add_done_callback(self._ended)

    async def generate(self, request: Request) -> Completion:
        number = next(self._numbers)
        answer: asyncio.Future[Completion] = asyncio.get_running_loop().create_future()
        self.waiting[number] = answer
        self._requests.append((number, request))
        self._wake()
        try:
            return await answer
        except asyncio.CancelledError:
            self._aborts.append(number)
            self._wake()
            raise
        finally:
            del self.waiting[number]

    async def score(self, tokens: Ids) -> Floats:
        try:
            logprobs = await self.actor.remote.score(tokens)
        except (ActorLostError, EngineDiedError) as error:
            self.close()
            raise EngineDiedError(str(error)) from None
        return logprobs

    def close(self) -> None:
        if self.open:
            self.open = False
            for loop in self._loops:
                loop.cancel()
            for answer in self.waiting.values():
                if not answer.done():
                    answer.set_exception(EngineDiedError(f"{self.actor.id} is gone"))
            self.sent.set()
            self._changed()

    def _ended(self, loop: asyncio.Task[None]) -> None:
        if not loop.cancelled():
            loop.exception()
        self.close()

    def _wake(self) -> None:
        if self.open:
            self.sent.clear()
            self._due.set()

    async def _send(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            requests, aborts, self._requests, self._aborts = self._requests, self._aborts, [], []
            await self.actor.remote.submit(self._caller, requests, aborts)
            if not self._due.is_set():
                self.sent.set()
            await self._let_batch_fill()

    async def _receive(self) -> None:
        while True:
            answers, paused = await self.actor.remote.collect(self._caller, self.paused)
            if paused != self.paused:
                self.paused = paused
                self._changed()
            for number, result in answers:
                if isinstance(result, EngineDiedError):
                    raise result
                if (answer := self.waiting.get(number)) and not answer.done():
                    answer.set_exception(result) if isinstance(result, Exception) else answer.set_result(result)
            await self._let_batch_fill()

    async def _let_batch_fill(self) -> None:
        """Ray charges by the call, so a crowded line that calls as often as it can only starves its own processes."""
        if len(self.waiting) > _BATCHING_ABOVE:
            await asyncio.sleep(_BATCHING_DELAY)


class EngineClient:
    def __init__(self, caller: str, directory: Directory) -> None:
        self._caller, self._directory = caller, directory
        self._channels: dict[ActorId, _EngineChannel] = {}
        self._available = asyncio.Event()
        self._updating = asyncio.Lock()
        self._idle_total = 0.0
        self._idle_since: float | None = time.monotonic()
        self._loaded: tuple[EngineInfo, Tokenizer] | None = None

    @property
    def info(self) -> EngineInfo:
        assert self._loaded, "no engine has been offered yet"
        return self._loaded[0]

    @property
    def tokenizer(self) -> Tokenizer:
        assert self._loaded, "no engine has been offered yet"
        return self._loaded[1]

    async def use(self, engines: Collection[ActorId]) -> bool:
        """Call these engines from now on, and no others. Returns whether the model's tokenizer is at hand."""
        async with self._updating:
            for engine, channel in list(self._channels.items()):
                if engine not in engines or not channel.open:
                    self._channels.pop(engine).close()
            for engine in set(engines) - self._channels.keys():
                with suppress(ActorLostError):
                    if actor := await self._directory.find(engine):
                        await self._connect(actor)
            self._changed()
            return self._loaded is not None

    async def _connect(self, actor: Handle[EngineApi]) -> None:
        if not self._loaded:
            info = await actor.remote.info()
            tokenizer = await asyncio.to_thread(load_tokenizer, info.tokenizer, info.trust_remote_code, info.revision)
            self._loaded = info, tokenizer
        # A line that broke may have left requests behind, whose numbers the new one would use again.
        await actor.remote.forget([self._caller])
        self._channels[actor.id] = _EngineChannel(actor, self._caller, self._changed)

    @property
    def connected(self) -> list[ActorId]:
        return sorted(engine for engine, channel in self._channels.items() if channel.open)

    async def ready(self) -> None:
        """Wait until `info` and `tokenizer` are at hand."""
        while not self._loaded:
            await self._available.wait()

    def generate(self, request: Request, affinity: Affinity) -> Awaitable[Completion]:
        return self._ask(_EngineChannel.generate, request, affinity)

    def score(self, tokens: Ids, affinity: Affinity) -> Awaitable[Floats]:
        return self._ask(_EngineChannel.score, tokens, affinity)

    async def _ask(self, method: Callable[[_EngineChannel, Q], Awaitable[A]], question: Q, affinity: Affinity) -> A:
        deaths = 0
        while True:
            channel = self._channels.get(affinity.engine) if affinity.engine else None
            if not channel or not channel.open:
                await self._available.wait()
                channels = [channel for channel in self._channels.values() if channel.open]
                if not channels:
                    continue
                channel = min(channels, key=lambda channel: (channel.paused, len(channel.waiting)))
                affinity.engine = channel.actor.id
            try:
                return await method(channel, question)
            except EngineDiedError:
                if (deaths := deaths + 1) == _MOST_DEATHS:
                    raise EngineDiedError(f"{deaths} engines died while they had this request") from None

    async def flush(self) -> None:
        """Return once every abort so far has reached its engine."""
        for channel in list(self._channels.values()):
            await channel.sent.wait()

    def idle_seconds(self) -> float:
        """For how long in all an engine has been paused, or none has been there. Deadlines leave that out."""
        return self._idle_total + (0 if self._idle_since is None else time.monotonic() - self._idle_since)

    def _changed(self) -> None:
        channels = [channel for channel in self._channels.values() if channel.open]
        self._available.set() if channels else self._available.clear()
        self._idle_total = self.idle_seconds()
        self._idle_since = time.monotonic() if not channels or any(channel.paused for channel in channels) else None

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()
