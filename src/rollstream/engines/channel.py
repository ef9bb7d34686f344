"""A process's connection to one engine, which batches the requests that go there and their answers."""

import asyncio
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable
from contextlib import asynccontextmanager
from functools import partial

from rollstream.cluster.handles import ActorLostError, Handle
from rollstream.engines.host import EngineDiedError
from rollstream.engines.protocol import Completion, EngineApi, Request, ServingState
from rollstream.errors import describe
from rollstream.wire import Floats, Ids
from rollstream.wire.tokens import Tokens

OnProgress = Callable[[int, Tokens], None]
"""A function of the offset of a chunk in its reply, and that chunk."""

# A channel with more than `_BATCHING_ABOVE` pending requests waits `_BATCHING_DELAY` seconds between calls. Both
# values come from the `long_tail` benchmark.
_BATCHING_ABOVE = 256
_BATCHING_DELAY = 0.008


class EngineChannel:
    """The connection to one engine. Requests made in one iteration of the event loop are sent in one call."""

    def __init__(self, actor: Handle[EngineApi], caller: str, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the channel closes, and when its engine pauses or resumes."""
        self.actor, self._caller, self._on_change = actor, caller, on_change
        self.open = True
        self.state: ServingState = "serving"
        self.loss = ""
        """The error that closed the channel, if one did."""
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
        self._loops: list[asyncio.Task[None]] = []
        self._start_loop(self._send())
        self._start_loop(self._receive())

    @property
    def paused(self) -> bool:
        return self.state != "serving"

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
            logprobs = await self.actor.remote.score(self._caller, tokens)
        except (ActorLostError, EngineDiedError) as error:
            self.loss = str(error)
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
            await self.actor.remote.submit(self._caller, requests, aborts)
            if not self._send_due.is_set():
                self.sent.set()
            await self._let_batch_fill()

    async def _receive(self) -> None:
        while True:
            answers, state = await self.actor.remote.collect(self._caller, self.state)
            if state != self.state:
                self.state = state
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


class IsolatedChannel(EngineChannel):
    """A channel that reserves its engine while it has requests, so that no other caller's run beside them."""

    def __init__(self, actor: Handle[EngineApi], caller: str, on_change: Callable[[], None]) -> None:
        super().__init__(actor, caller, on_change)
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
    async def reserved(self, holder: Hashable) -> AsyncIterator[None]:
        """Wait until the engine runs this channel's requests alone, and keep it so for the length of the block."""
        self.holders[holder] += 1
        self._holders_changed.set()
        self._on_change()
        try:
            await self._reserved.wait()
            if not self.open:
                raise EngineDiedError(f"{self.actor.id} is gone")
            yield
        finally:
            self.holders -= Counter([holder])
            self._holders_changed.set()
            self._on_change()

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
            self._on_change()
            await self._until(lambda: not self.holders)
            self._reserved.clear()
            await self.sent.wait()
            await self.actor.remote.release(self._caller)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._holders_changed.clear()
            await self._holders_changed.wait()
