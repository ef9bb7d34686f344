"""The client through which a process calls the engines of one model. If an engine dies, its requests go to another."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from rollstream.cluster.handles import ActorLostError, Directory, Handle
from rollstream.cluster.ids import ActorId
from rollstream.config import Config
from rollstream.engines.host import EngineDiedError
from rollstream.engines.protocol import Completion, EngineApi, EngineInfo, Request
from rollstream.rendering.renderer import Renderer, load_renderer
from rollstream.wire import Floats, Ids
from rollstream.wire.tokens import Tokens

A = TypeVar("A")
R = TypeVar("R")
OnProgress = Callable[[int, Tokens], None]
"""A function of the offset of a chunk in its reply, and that chunk."""

# A request that is running each time an engine dies is the likely cause, so it must not be retried for ever.
_MAX_DEATHS = 5
# A channel with more than `_BATCHING_ABOVE` pending requests waits `_BATCHING_DELAY` seconds between calls. Both
# values come from the `long_tail` benchmark.
_BATCHING_ABOVE = 256
_BATCHING_DELAY = 0.008


@dataclass(slots=True)
class Affinity:
    """The engine that related requests go to, since it has their prefix cached."""

    engine: ActorId | None = None


class _EngineChannel:
    """The connection to one engine. Requests made in one iteration of the event loop are sent in one call."""

    def __init__(self, actor: Handle[EngineApi], caller: str, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the channel closes, and when its engine pauses or resumes."""
        self.actor, self._caller, self._on_change = actor, caller, on_change
        self.open, self.paused = True, False
        self.pending: dict[int, asyncio.Future[Completion]] = {}
        self._chunks: dict[int, Callable[[Tokens], None]] = {}
        """What takes the chunks, all but the last, of each pending request that asked for chunks."""
        self.sent = asyncio.Event()
        """Set while every request and abort so far has reached the engine, and once the channel is closed."""
        self.sent.set()
        self._numbers = itertools.count()
        self._requests: list[tuple[int, Request]] = []
        self._aborts: list[int] = []
        self._send_due = asyncio.Event()
        self._loops = [asyncio.create_task(self._send()), asyncio.create_task(self._receive())]
        for loop in self._loops:
            loop.add_done_callback(self._on_loop_done)

    async def generate(self, request: Request, on_progress: OnProgress | None = None) -> Completion:
        number = next(self._numbers)
        answer: asyncio.Future[Tokens] = asyncio.get_running_loop().create_future()
        self.pending[number] = answer
        chunks: list[Tokens] = []
        if request.chunk_tokens:
            self._chunks[number] = partial(_take_chunk, chunks, on_progress)
        self._requests.append((number, request))
        self._schedule_send()
        try:
            last = await answer
        except asyncio.CancelledError:
            self._aborts.append(number)
            self._schedule_send()
            raise
        finally:
            del self.pending[number]
            self._chunks.pop(number, None)
        return Tokens.join([*chunks, last]) if chunks else last

    async def score(self, tokens: Ids) -> Floats:
        try:
            logprobs = await self.actor.remote.score(tokens)
        except (ActorLostError, EngineDiedError) as error:
            self.close()
            raise EngineDiedError(str(error)) from None
        return logprobs

    def close(self) -> None:
        """Stop calling the engine, and fail the pending requests with EngineDiedError."""
        if self.open:
            self.open = False
            for loop in self._loops:
                loop.cancel()
            for answer in self.pending.values():
                if not answer.done():
                    answer.set_exception(EngineDiedError(f"{self.actor.id} is gone"))
            self.sent.set()
            self._on_change()

    def _on_loop_done(self, loop: asyncio.Task[None]) -> None:
        if not loop.cancelled():
            loop.exception()
        self.close()

    def _schedule_send(self) -> None:
        if self.open:
            self.sent.clear()
            self._send_due.set()

    async def _send(self) -> None:
        while True:
            await self._send_due.wait()
            self._send_due.clear()
            requests, aborts, self._requests, self._aborts = self._requests, self._aborts, [], []
            await self.actor.remote.submit(self._caller, requests, aborts)
            if not self._send_due.is_set():
                self.sent.set()
            await self._let_batch_fill()

    async def _receive(self) -> None:
        while True:
            answers, paused = await self.actor.remote.collect(self._caller, self.paused)
            if paused != self.paused:
                self.paused = paused
                self._on_change()
            for number, result in answers:
                if isinstance(result, EngineDiedError):
                    raise result
                if not (answer := self.pending.get(number)) or answer.done():
                    continue
                if isinstance(result, Exception):
                    answer.set_exception(result)
                elif result.finish_reason:
                    answer.set_result(result)
                else:
                    self._chunks[number](result)
            await self._let_batch_fill()

    async def _let_batch_fill(self) -> None:
        """Wait briefly if many requests are pending, so that the next call carries more of them.

        Ray's overhead is per call, so a busy channel that called as often as it could would starve its own processes.
        """
        if len(self.pending) > _BATCHING_ABOVE:
            await asyncio.sleep(_BATCHING_DELAY)


def _take_chunk(chunks: list[Tokens], on_progress: OnProgress | None, chunk: Tokens) -> None:
    if on_progress:
        # The loop calls it, so that an exception in it does not close the channel that other requests share.
        asyncio.get_running_loop().call_soon(on_progress, sum(map(len, chunks)), chunk)
    chunks.append(chunk)


class EngineClient:
    """Balances requests over the engines of one model, and provides that model's renderer."""

    def __init__(self, caller: str, directory: Directory, config: Config, model: str) -> None:
        """`caller` is a name that is unique to this process, and `model` is a key of `config.engines`."""
        self._settings, self._base = config.engines[model], config.base
        self._caller, self._directory = caller, directory
        self._channels: dict[ActorId, _EngineChannel] = {}
        self._available = asyncio.Event()
        self._updating = asyncio.Lock()
        self._idle_total = 0.0
        self._idle_since: float | None = time.monotonic()
        self._loaded: tuple[EngineInfo, Renderer] | None = None

    @property
    def info(self) -> EngineInfo:
        assert self._loaded, "no engine has been connected yet"
        return self._loaded[0]

    @property
    def renderer(self) -> Renderer:
        assert self._loaded, "no engine has been connected yet"
        return self._loaded[1]

    async def use(self, engines: Collection[ActorId]) -> bool:
        """Call these engines from now on, and no others. Returns whether the model's tokenizer is loaded."""
        async with self._updating:
            for engine, channel in list(self._channels.items()):
                if engine not in engines or not channel.open:
                    self._channels.pop(engine).close()
            for engine in set(engines) - self._channels.keys():
                with suppress(ActorLostError):
                    if actor := await self._directory.find(engine):
                        await self._connect(actor)
            self._refresh_state()
            return self._loaded is not None

    async def _connect(self, actor: Handle[EngineApi]) -> None:
        if not self._loaded:
            info = await actor.remote.info()
            source = info.tokenizer, info.trust_remote_code, info.revision
            self._loaded = info, await asyncio.to_thread(load_renderer, self._settings, self._base, source)
        # A channel that broke may have left requests behind, whose numbers the new one would use again.
        await actor.remote.forget([self._caller])
        self._channels[actor.id] = _EngineChannel(actor, self._caller, self._refresh_state)

    @property
    def connected(self) -> list[ActorId]:
        return sorted(engine for engine, channel in self._channels.items() if channel.open)

    async def ready(self) -> None:
        """Wait until `info` and `renderer` are available."""
        while not self._loaded:
            await self._available.wait()

    def generate(
        self, request: Request, affinity: Affinity, on_progress: OnProgress | None = None
    ) -> Awaitable[Completion]:
        """Sample a whole reply.

        With `request.chunk_tokens`, `on_progress` gets each chunk but the last as it arrives. If the engine dies, the
        reply starts again on another, at offset 0.
        """
        method = partial(_EngineChannel.generate, on_progress=on_progress) if on_progress else _EngineChannel.generate
        return self._route(method, request, affinity)

    def score(self, tokens: Ids, affinity: Affinity) -> Awaitable[Floats]:
        return self._route(_EngineChannel.score, tokens, affinity)

    async def _route(self, method: Callable[[_EngineChannel, A], Awaitable[R]], argument: A, affinity: Affinity) -> R:
        """Call `method` on the affinity's engine, or else on the least loaded one. Retry if that engine dies."""
        deaths = 0
        while True:
            channel = self._channels.get(affinity.engine) if affinity.engine else None
            if not channel or not channel.open:
                await self._available.wait()
                channels = [channel for channel in self._channels.values() if channel.open]
                if not channels:
                    continue
                channel = min(channels, key=lambda channel: (channel.paused, len(channel.pending)))
                affinity.engine = channel.actor.id
            try:
                return await method(channel, argument)
            except EngineDiedError:
                if (deaths := deaths + 1) == _MAX_DEATHS:
                    raise EngineDiedError(f"{deaths} engines died while they had this request") from None

    async def flush(self) -> None:
        """Wait until every abort so far has reached its engine."""
        for channel in list(self._channels.values()):
            await channel.sent.wait()

    def idle_seconds(self) -> float:
        """Return the total time for which any engine was paused or none was connected. Deadlines exclude that time."""
        return self._idle_total + (0 if self._idle_since is None else time.monotonic() - self._idle_since)

    def _refresh_state(self) -> None:
        channels = [channel for channel in self._channels.values() if channel.open]
        self._available.set() if channels else self._available.clear()
        self._idle_total = self.idle_seconds()
        self._idle_since = time.monotonic() if not channels or any(channel.paused for channel in channels) else None

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()
