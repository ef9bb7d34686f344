"""The actor that hosts an engine. Requests and answers travel in batches, so that many share one call."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from rollstream.cluster.actors import Supervised
from rollstream.cluster.devices import exclusive_start
from rollstream.config import Config
from rollstream.config.root import POLICY
from rollstream.engines.capabilities import Capabilities, uses_adapters
from rollstream.engines.codec import decode_request, encode
from rollstream.engines.common import score_with
from rollstream.engines.isolation import Reservation, is_isolated
from rollstream.engines.protocol import Collected, Engine, EngineAnswer, EngineApi, EngineInfo, Request, ServingState
from rollstream.engines.registry import make_engine, resolve_kind
from rollstream.engines.watchdog import Watchdog, probe_request
from rollstream.errors import PermanentError, RollstreamError, describe
from rollstream.util.aio import wait_for
from rollstream.weights.loader import Gate, LoadedWeights, WeightLoader
from rollstream.weights.transports.registry import Transports
from rollstream.wire import Floats, Ids
from rollstream.wire.journal import Published
from rollstream.wire.media import Media
from rollstream.wire.tokens import Scores, Tokens
from rollstream.wire.weights import Layout

_NO_GATE = nullcontext()
_LONG_POLL_SECONDS = 10.0
_REPORT_SECONDS = 0.2
"""How often a caller hears of chunks and of queued requests. No one waits for those, so they share a call."""


class EngineDiedError(RollstreamError):
    """The engine failed for reasons of its own, so the request may go to another."""


@dataclass
class _Caller:
    """The requests that one calling process has running, and the answers that it has yet to collect."""

    isolated: bool
    in_engine: int = 0
    """How many of its requests are past every gate."""
    running: dict[int, asyncio.Task[None]] = field(default_factory=dict)
    admitted: dict[int, Request] = field(default_factory=dict)
    """The running requests that are past every gate."""
    answers: list[EngineAnswer] = field(default_factory=list)
    ended: bool = False
    """Whether any of the answers ends its request."""
    queued: set[int] = field(default_factory=set)
    """The queued requests that the caller was last told of."""
    report_due: float = 0
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when a request ends, when the first starts, and when the engine pauses or resumes."""


class EngineHost(Supervised, EngineApi):
    """The object inside an engine's actor. `EngineApi` describes its methods."""

    _capabilities: Capabilities

    def __init__(self, config: Config, model: str, has_gpu: bool = False) -> None:
        """`model` is the name in `config.engines` of the model to serve."""
        super().__init__()
        self._run_config, self._model = config, model
        self._config, self._has_gpu = config.engines[model], has_gpu
        self._engine: Engine | None = None
        self._starting: asyncio.Task[EngineInfo] | None = None
        self._callers: dict[str, _Caller] = {}
        self._watchdog: Watchdog | None = None
        self._gate_closed = False
        self._gate = Gate(self._on_gate)
        weights = config.training.weights if config.training and model == POLICY else "full"
        self._loader = WeightLoader(self._config, self._started_watchdog, self._gate, weights)
        self._reservation = Reservation(3 * _LONG_POLL_SECONDS, self._notify_callers)
        self._in_engine = 0
        self._served = 0

    async def start(self) -> None:
        await self.info()

    async def info(self) -> EngineInfo:
        self._starting = self._starting or asyncio.create_task(self._load())
        return await asyncio.shield(self._starting)

    async def _load(self) -> EngineInfo:
        self._engine = await asyncio.to_thread(make_engine, self._config, self._has_gpu, self._run_config.base)
        self._engine.uses_adapters = uses_adapters(self._run_config, self._model)
        async with exclusive_start(self._config.gpus):
            info = await self._engine.start()
        self._capabilities = Capabilities(resolve_kind(self._config, self._has_gpu), info)
        self._capabilities.check_config(self._run_config, self._model)
        self._watchdog = Watchdog(
            self._engine, self._run_config, self._model, lambda: self._in_engine > 0, self._notify_callers
        )
        return info

    def report(self) -> dict[str, Any]:
        if checked := self._watchdog or self._engine:
            checked.check()
        requests, loaded = sum(len(state.running) for state in self._callers.values()), self._loader.loaded
        state = {"version": loaded.version, "paused": self._gate_closed, "asleep": loaded.asleep}
        reserved = {"reserved_for": self._reservation.owner} if self._reservation.owner else {}
        stall = self._watchdog.report() if self._watchdog else {}
        return {"requests": requests, "served": self._served} | state | stall | reserved

    async def submit(self, caller: str, requests: Sequence[tuple[int, bytes]], aborts: Sequence[int]) -> None:
        state = self._caller(caller)
        if requests and not state.running:
            state.report_due = time.monotonic() + _REPORT_SECONDS
            state.changed.set()
        for number, request in requests:
            state.running[number] = asyncio.create_task(self._answer(state, number, request))
        await _abort([state.running.pop(number) for number in aborts if number in state.running])

    async def collect(self, caller: str, known: ServingState) -> Collected:
        state, deadline, queued = self._caller(caller), time.monotonic() + _LONG_POLL_SECONDS, None
        self._reservation.renew(caller)
        while (now := time.monotonic()) < deadline:
            if now >= state.report_due:
                state.report_due, queued = now + _REPORT_SECONDS, self._queue_change(state)
                if state.answers or queued is not None:
                    break
            if state.ended or known != self._serving_state(state):
                break
            await wait_for(state.changed, (state.report_due if state.running else deadline) - now)
        answers, state.answers, state.ended = state.answers, [], False
        return Collected(answers, self._serving_state(state), queued)

    def _queue_change(self, state: _Caller) -> set[int] | None:
        """Return the caller's requests that wait at a gate or in the engine's queue, unless it knows those already."""
        queued = state.running.keys() - state.admitted.keys()
        if engine := self._engine:
            queued.update(number for number, request in state.admitted.items() if engine.is_queued(request))
        known, state.queued = state.queued & state.running.keys(), queued
        return None if queued == known else queued

    async def forget(self, callers: Sequence[str]) -> None:
        gone = [self._callers.pop(caller) for caller in callers if caller in self._callers]
        await _abort([task for state in gone for task in state.running.values()])
        for caller in callers:
            self._reservation.release(caller)

    async def reserve(self, caller: str) -> None:
        await self._reservation.acquire(caller)
        await self.self_test()

    async def release(self, caller: str) -> None:
        self._reservation.release(caller)

    async def self_test(self) -> None:
        with suppress(Exception):  # An engine may refuse the request, as long as it lives.
            async with self._admitted(_Caller(isolated=True)) as engine:
                await engine.generate(probe_request())
        self.report()

    async def score(
        self, caller: str, tokens: Ids, top_logprobs: int = 0, media: tuple[Media, ...] = ()
    ) -> Floats | Scores:
        try:
            async with self._admitted(self._caller(caller)) as engine:
                self._capabilities.check_score(top_logprobs, media)
                return await score_with(engine, tokens, top_logprobs, media)
        except Exception as error:
            raise self._portable_error(error) from None

    async def layout(self) -> tuple[str, Layout | None]:
        return resolve_kind(self._config, self._has_gpu), await self._loader.layout((await self.info()).dtype)

    async def adopt(self, epoch: int) -> LoadedWeights:
        return await self._loader.adopt(epoch)

    async def prepare(self, epoch: int, chain: Sequence[Published], transports: Transports) -> None:
        await self._loader.prepare(epoch, chain, transports, (await self.info()).dtype)

    async def load(self, epoch: int, publication: Published, timeout: float) -> LoadedWeights:
        return await self._loader.load(epoch, publication, timeout)

    async def set_mode(self, epoch: int, asleep: bool, out_of_sync: bool, timeout: float) -> LoadedWeights:
        return await self._loader.set_mode(epoch, asleep, out_of_sync, timeout)

    async def prune(
        self, transports: Transports, kinds: Collection[str], drop: Collection[str], keep: Collection[str]
    ) -> None:
        for kind in kinds:
            await asyncio.to_thread(transports.get(kind).prune, drop, keep)

    async def close(self) -> None:
        self._loader.close()
        await self.forget(list(self._callers))
        if self._starting:
            self._starting.cancel()
        if self._watchdog:
            await self._watchdog.close()
        if self._engine:
            await self._engine.close()

    def _caller(self, name: str) -> _Caller:
        if name not in self._callers:
            self._callers[name] = _Caller(is_isolated(name))
        return self._callers[name]

    def _serving_state(self, state: _Caller) -> ServingState:
        if not state.in_engine and (self._gate_closed or (self._reservation.owner and not state.isolated)):
            return "held"
        # Deadlines run while a reservation waits for the caller's requests, or one that never ends would block both.
        return "paused" if self._gate_closed or (self._watchdog and self._watchdog.stalled) else "serving"

    def _on_gate(self, closed: bool) -> None:
        self._gate_closed = closed
        self._notify_callers()

    def _notify_callers(self) -> None:
        """Tell the callers whether the engine is paused, since their deadlines do not run while it is."""
        for state in self._callers.values():
            state.changed.set()

    @asynccontextmanager
    async def _admitted(self, state: _Caller) -> AsyncIterator[Engine]:
        """Wait until a request may start, and count it as in the engine for the length of the block."""
        async with _NO_GATE if state.isolated else self._reservation.gate, self._gate:
            try:
                yield self._enter(state)
            finally:
                self._leave(state)
        self._started_watchdog().progress()

    def _enter(self, state: _Caller) -> Engine:
        self._in_engine += 1
        state.in_engine += 1
        assert self._engine is not None
        return self._engine

    def _leave(self, state: _Caller) -> None:
        self._in_engine -= 1
        state.in_engine -= 1
        if not state.in_engine and self._serving_state(state) == "held":
            state.changed.set()

    async def _generate(self, state: _Caller, number: int, encoded: bytes) -> bytes:
        """Run a request, queue the chunks of its reply as they come, and return the last one."""
        self._capabilities.check_request(request := decode_request(encoded))
        sent = 0

        def on_chunk(chunk: Tokens) -> None:
            nonlocal sent
            sent += len(chunk)
            self._started_watchdog().progress()
            state.answers.append((number, encode(chunk)))

        # No engine can enter a grammar midway, so a constrained reply could not go on from a chunk.
        streams = request.chunk_tokens and not request.constraint and "chunks" in self._capabilities
        # This is `_admitted` written out, which saves every request the cost of a generator.
        async with _NO_GATE if state.isolated else self._reservation.gate, self._gate:
            try:
                engine, state.admitted[number] = self._enter(state), request
                reply = await (engine.generate(request, on_chunk) if streams else engine.generate(request))
            finally:
                self._leave(state)
        self._started_watchdog().progress()
        return encode(reply[sent:] if sent else reply)

    def _started_watchdog(self) -> Watchdog:
        assert self._watchdog is not None
        return self._watchdog

    async def _answer(self, state: _Caller, number: int, request: bytes) -> None:
        """Run a request, and queue the end of its reply or its error."""
        answer: bytes | RollstreamError
        try:
            answer = await self._generate(state, number, request)
            self._served += 1
        except Exception as error:
            answer = self._portable_error(error)
        finally:
            state.running.pop(number, None)
            state.admitted.pop(number, None)
        state.answers.append((number, answer))
        state.ended = True
        state.changed.set()

    def _portable_error(self, error: BaseException) -> RollstreamError:
        """Convert an error to one that a caller can load without the engine's packages.

        Its type says whose fault it was: the engine's (EngineDiedError) or the request's.
        """
        try:
            self.report()
        except Exception as fatal:
            return EngineDiedError(describe(fatal))
        kind = PermanentError if isinstance(error, PermanentError) else RollstreamError
        return kind(f"the engine failed a request: {describe(error)}")


async def _abort(tasks: Sequence[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks)
