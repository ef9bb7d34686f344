"""A process's connection to one engine, which batches the requests that go there and their answers."""

import asyncio
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass

from rollstream.cluster.handles import ActorLostError, Handle
from rollstream.engines.chunks import PartialReply
from rollstream.engines.clock import WAITING, SampleClock, Stopwatch
from rollstream.engines.codec import decode_tokens, encode
from rollstream.engines.host import EngineDiedError
from rollstream.engines.protocol import Completion, EngineApi, ServingState
from rollstream.errors import describe
from rollstream.wire import Floats, Ids
from rollstream.wire.media import Media
from rollstream.wire.tokens import Scores

# A channel with more than `_BATCHING_ABOVE` pending requests waits `_BATCHING_DELAY` seconds between Ray calls. Both
# values come from the `long_tail` benchmark.
_BATCHING_ABOVE = 256
_BATCHING_DELAY = 0.008
_DIRECT_CALL_BYTES = 1 << 20
"""Where a direct call's requests are cut. A larger call outgrows the CPU's caches, and costs more for each byte."""
_REQUEST_NUMBERS = itertools.count()
"""No two channels share a number, since an engine may answer a new channel with the reply to a broken one's request."""


@dataclass(slots=True, eq=False)
class _Pending:
    """A request that has been sent, and has not ended."""

    reply: PartialReply
    clock: SampleClock
    ended: asyncio.Future[None]


class EngineChannel:
    """The connection to one engine. Requests made in one iteration of the event loop are sent in one call."""

    def __init__(self, actor: Handle[EngineApi], caller: str, on_close: Callable[[], None]) -> None:
        """`on_close` is called when the channel closes."""
        self.actor, self._caller, self._on_close = actor, caller, on_close
        self.open = True
        self.state: ServingState = "serving"
        self.loss = ""
        """The error that closed the channel, if one did."""
        self.pending: dict[int, _Pending] = {}
        self._queued: set[int] = set()
        self._pauses = Stopwatch()
        self._paused_seconds = self._pauses.seconds
        self.sent = asyncio.Event()
        """Set while every request and abort so far has reached the engine, and once the channel is closed."""
        self.sent.set()
        self._requests: list[tuple[int, bytes]] = []
        self._aborts: list[int] = []
        self._send_due = asyncio.Event()
        self._loops: list[asyncio.Task[None]] = []
        self._start_loop(self._send())
        self._start_loop(self._receive())

    @property
    def paused(self) -> bool:
        return self.state != "serving"

    async def generate(self, reply: PartialReply, clock: SampleClock) -> Completion:
        """Sample the rest of a reply, and return all of it. Its chunks are added to it as they arrive."""
        number, request = next(_REQUEST_NUMBERS), encode(reply.remaining())
        pending = self.pending[number] = _Pending(reply, clock, asyncio.get_running_loop().create_future())
        self._requests.append((number, request))
        self._schedule_send()
        clock.set(pending, self._paused_seconds)
        try:
            await pending.ended
        except asyncio.CancelledError:
            self._aborts.append(number)
            self._schedule_send()
            raise
        finally:
            del self.pending[number]
            clock.clear(pending)
        return reply.joined()

    async def score(
        self, tokens: Ids, clock: SampleClock, top_logprobs: int = 0, media: tuple[Media, ...] = ()
    ) -> Floats | Scores:
        clock.set(call := object(), self._paused_seconds)
        try:
            return await self.actor.remote.score(self._caller, tokens, top_logprobs, media)
        except (ActorLostError, EngineDiedError) as error:
            self.loss = self.loss or str(error)
            self.close()
            raise EngineDiedError(str(error)) from None
        finally:
            clock.clear(call)

    def close(self) -> None:
        """Stop calling the engine, and fail the pending requests with EngineDiedError."""
        if self.open:
            self.open = False
            for loop in self._loops:
                loop.cancel()
            for pending in self.pending.values():
                if not pending.ended.done():
                    pending.ended.set_exception(EngineDiedError(f"{self.actor.id} is gone"))
            self.actor.disconnect()
            self.sent.set()
            self._time_pauses()
            self._on_close()

    def _time_pauses(self) -> None:
        self._pauses.set(self.open and self.paused)

    def _start_loop(self, loop: Coroutine[None, None, None]) -> None:
        self._loops.append(asyncio.create_task(loop))
        self._loops[-1].add_done_callback(self._on_loop_done)

    def _on_loop_done(self, loop: asyncio.Task[None]) -> None:
        if not loop.cancelled() and (error := loop.exception()):
            self.loss = self.loss or describe(error)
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
            *batches, last = _split(requests) if self.actor.is_direct else [requests]
            for batch in batches:
                await self.actor.remote.submit(self._caller, batch, [])
            # The aborts go last, since the engine ignores one that comes before its request.
            await self.actor.remote.submit(self._caller, last, aborts)
            if not self._send_due.is_set():
                self.sent.set()
            await self._let_batch_fill()

    async def _receive(self) -> None:
        while True:
            answers, state, queued = await self.actor.remote.collect(self._caller, self.state)
            if state != self.state:
                self.state = state
                self._time_pauses()
            if queued is not None:
                for number in (queued ^ self._queued) & self.pending.keys():
                    changed = self.pending[number]
                    changed.clock.set(changed, WAITING if number in queued else self._paused_seconds)
                self._queued = queued
            death = None
            for number, result in answers:
                if isinstance(result, EngineDiedError):
                    death = death or result  # Other requests' chunks may follow it, and are worth keeping.
                    continue
                if not (pending := self.pending.get(number)) or pending.ended.done():
                    continue
                if isinstance(result, Exception):
                    pending.ended.set_exception(result)
                else:
                    pending.reply.add(chunk := decode_tokens(result))
                    if chunk.finish_reason:
                        pending.ended.set_result(None)
            if death:
                raise death
            await self._let_batch_fill()

    async def _let_batch_fill(self) -> None:
        """Wait briefly if many requests are pending, so that the next call carries more of them.

        Ray's overhead is per call, so a busy channel that called as often as it could would starve its own processes.
        """
        if len(self.pending) > _BATCHING_ABOVE and not self.actor.is_direct:
            await asyncio.sleep(_BATCHING_DELAY)


def _split(requests: list[tuple[int, bytes]]) -> list[list[tuple[int, bytes]]]:
    """Return one or more batches, each of which ends once it has `_DIRECT_CALL_BYTES`."""
    batches: list[list[tuple[int, bytes]]] = [[]]
    size = 0
    for request in requests:
        if size >= _DIRECT_CALL_BYTES:
            batches.append([])
            size = 0
        batches[-1].append(request)
        size += len(request[1])
    return batches


class IsolatedChannel(EngineChannel):
    """A channel that reserves its engine while it has requests, so that no other caller's run beside them."""

    def __init__(self, actor: Handle[EngineApi], caller: str, on_close: Callable[[], None]) -> None:
        super().__init__(actor, caller, on_close)
        self.holders: Counter[Hashable] = Counter()
        """The number of requests of each attempt that holds the reservation or waits for it."""
        self.holders_at_death = 0
        """How many attempts had requests in the engine when the channel closed."""
        self._reserved, self._holders_changed = asyncio.Event(), asyncio.Event()
        self._start_loop(self._keep_reservation())

    @property
    def paused(self) -> bool:
        return super().paused or (bool(self.holders) and not self._reserved.is_set())

    @asynccontextmanager
    async def reserved(self, holder: Hashable, clock: SampleClock) -> AsyncIterator[None]:
        """Wait until the engine runs this channel's requests alone, and keep it so for the length of the block."""
        self.holders[holder] += 1
        self._holders_changed.set()
        self._time_pauses()
        try:
            with clock.waiting():
                await self._reserved.wait()
            if not self.open:
                raise EngineDiedError(f"{self.actor.id} is gone")
            yield
        finally:
            self.holders -= Counter([holder])
            self._holders_changed.set()
            self._time_pauses()

    def close(self) -> None:
        if self.open:
            if self._reserved.is_set():
                self.holders_at_death = len(self.holders)
            else:
                self.state = "held"
            self._reserved.set()
        super().close()

    async def _keep_reservation(self) -> None:
        while True:
            await self._until(lambda: bool(self.holders))
            await self.actor.remote.reserve(self._caller)
            self._reserved.set()
            self._time_pauses()
            await self._until(lambda: not self.holders)
            self._reserved.clear()
            await self.sent.wait()
            await self.actor.remote.release(self._caller)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._holders_changed.clear()
            await self._holders_changed.wait()
