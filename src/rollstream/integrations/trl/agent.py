"""Plays a run's `outside` samples in the trainer's process, directly on the store, with no gateway between."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from rollstream.client.run import Run
from rollstream.errors import InputError, RollstreamError
from rollstream.gateway.samples import Samples
from rollstream.protocols import openai_chat
from rollstream.protocols.calls import Json, Refusal
from rollstream.store.episodes.agent_sessions import AgentVerdict, SampleGoneError, queue_of
from rollstream.util.aio import cancel, race, wait_for
from rollstream.wire import Task

Complete = Callable[[dict[str, Any]], Awaitable[Json | Refusal]]
"""Answers a chat completion request, with the response's body, as the next turn of a sample."""

_POLL_INTERVAL = 1.0
_INTERRUPT_INTERVAL = 0.05


class BackgroundAgent:
    """Opens every sample that the run offers, and plays it on the connection's event loop while the trainer trains."""

    def __init__(self, run: Run, play: Callable[[Task, Complete], Awaitable[AgentVerdict]]) -> None:
        assert run.config
        self._bridge, self._play = run._bridge, play
        self._samples = Samples(run.config, run._inner._store)
        self._sessions, self._queue = self._samples.sessions, queue_of(None)
        self._open: set[str] = set()
        self._error: BaseException | None = None
        self._is_stopping = False

    def abandon_earlier(self) -> None:
        """Have the samples that a killed trainer left open offered again. No other agent may be playing yet."""

        async def abandon() -> None:
            await self._sessions.abandon(await self._sessions.open_ids(self._queue))

        self._bridge.run(abandon())

    @contextmanager
    def playing(self) -> Iterator[None]:
        """Play for the length of the block. An error ends the block's waits for the run, and is raised from it."""

        async def start() -> asyncio.Task[None]:
            return asyncio.create_task(self._run())

        task = self._bridge.run(start())
        try:
            yield
        finally:
            self._is_stopping = True
            with suppress(RollstreamError):
                self._bridge.run(cancel(task))
            if self._error:
                raise self._error from self._error.__cause__  # This hides the error of the wait that it ended.

    async def _run(self) -> None:
        try:
            await race(self._sessions.follow(), self._sweep(), self._open_offers())
        except Exception as error:
            self._error = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
        finally:
            with suppress(RollstreamError):
                await self._sessions.abandon(self._open)
        while not self._is_stopping:
            self._bridge.interrupt()
            await asyncio.sleep(_INTERRUPT_INTERVAL)

    async def _sweep(self) -> None:
        while True:
            await self._sessions.sweep()
            await asyncio.sleep(_POLL_INTERVAL)

    async def _open_offers(self) -> None:
        with self._sessions.watch(f"offers:{self._queue}") as changed:
            async with asyncio.TaskGroup() as episodes:
                while True:
                    # The id is noted first, since a cancellation may come between the opening and its reply.
                    self._open.add(sample_id := secrets.token_hex(16))
                    with suppress(SampleGoneError):
                        while not (opened := await self._sessions.open(sample_id, self._queue)):
                            await wait_for(changed, _POLL_INTERVAL)
                        episodes.create_task(self._play_sample(sample_id, opened.task))

    async def _play_sample(self, sample_id: str, task: Task) -> None:
        async def complete(request: dict[str, Any]) -> Json | Refusal:
            try:
                exchange = await asyncio.to_thread(openai_chat.API.read, msgspec.json.encode(request))
                exchange.call.sort_results = False  # TRL's own loop puts the results of async tools last.
                reply = await self._samples.call(sample_id, exchange.call)
            except InputError as error:
                return Refusal(400, "invalid_request", str(error))
            return reply if isinstance(reply, Refusal) else exchange.body(reply)

        with suppress(SampleGoneError):  # The run has accounted for a sample that expired or was cancelled.
            verdict = await self._play(task, complete)
            packed = msgspec.json.encode(verdict)
            await self._sessions.finish(sample_id, packed, rewarded=verdict.error is None, turns=None)
        self._open.remove(sample_id)
