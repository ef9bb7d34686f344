"""The `outside` workflow: a sample that an agent plays through the gateway.

The gateway only puts calls and the reward in Redis. This answers them there, under an ordinary lease and deadline.
Every turn is on record before its agent sees it, so another runner can take the episode up where it was.
"""

import asyncio
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from rollstream.engines.protocol import Completion
from rollstream.engines.tokenizer import Tools
from rollstream.errors import FormatError, InputError, RollstreamError, describe
from rollstream.store.outside import NAMED, Look, Seat
from rollstream.tasking import cancel, wait_for
from rollstream.wire import Experience, Message, Sampling, Span, Task
from rollstream.workflows import completions
from rollstream.workflows.context import Context
from rollstream.workflows.recorder import Recorder, Turn
from rollstream.workflows.sequences import experiences

FORMAT = 1
_LOOK_EVERY = 5.0


class Verdict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """How an agent ends its sample. With neither a reward nor an error, the config's reward scores it."""

    reward: float | list[float] | None = None
    per_turn: bool = False
    metrics: dict[str, float] = {}
    info: dict[str, Any] = {}
    error: str | None = None


class _Record(msgspec.Struct):
    """One call as Redis keeps it. With no `messages` it got no reply: `filled` says whether for want of room."""

    format: int
    filled: bool = False
    parent: int = 0
    messages: list[Message] = []
    """Those that follow the parent's."""
    tools: Tools = None
    between: bytes = b""
    ids: bytes = b""
    logprobs: bytes = b""
    finish_reason: str = ""
    spans: list[Span] = []
    sampling: Sampling = Sampling()
    text: str = ""


async def outside(task: Task, ctx: Context) -> list[Experience]:
    lease, store = ctx._setting.lease, ctx._setting.outside
    if not lease or not store:
        raise InputError("the `outside` workflow waits for an agent at the gateway: start it with `rollstream up`")
    seat, look = Seat(store.link, lease, ctx.sample), None
    # A task that no agent has asked for is not late. A named group's agents are here, and must open it all.
    if not lease.batch.startswith(NAMED):
        ctx._deadline.suspend()
    try:
        with store.watch(seat.name) as news:
            while not look:
                episode = _Episode(seat, ctx)
                look = await episode.play(news)
    except asyncio.CancelledError:
        if ctx.time_left > 0:
            raise
        with suppress(TimeoutError):
            await asyncio.wait_for(seat.leave(), 2)
        raise RollstreamError("its agent posted no reward" if episode.opened else "no agent opened it") from None
    verdict = msgspec.json.decode(look.verdict, type=Verdict)
    if verdict.error is not None:
        await seat.leave()
        raise RollstreamError(f"its agent gave up: {verdict.error}")
    turns = list((await episode.recorded(look.calls)).values())
    return experiences(turns, verdict.reward, verdict.per_turn, verdict.metrics, verdict.info)


class _Episode:
    def __init__(self, seat: Seat, ctx: Context) -> None:
        self.seat, self._ctx, self.opened = seat, ctx, False
        self._recorder = Recorder(ctx._sampler)
        self._numbers: dict[Turn | None, int] = {None: 0}

    async def play(self, news: asyncio.Event) -> Look | None:
        """Answer calls, any number at once, until the agent's verdict comes.

        Returns None after an outage of Redis, which may have rolled back to before what is known here.
        """
        seen, answering, outages = 0, set[asyncio.Task[None]](), self.seat.link.outages

        def wake_on_error(call: asyncio.Task[None]) -> None:
            if not call.cancelled() and call.exception():
                news.set()

        self._ctx.published["waiting_for"] = "an agent to open it at the gateway"
        try:
            while (look := await self.seat.look(seen)).state != "finished":
                if self.seat.link.outages != outages:
                    return None
                if look.state == "open" and not self.opened:
                    await self._take_up(look)
                for number, request in look.requests:
                    answering.add(call := asyncio.create_task(self._answer(number, request)))
                    call.add_done_callback(wake_on_error)
                seen = look.calls
                await wait_for(news, _LOOK_EVERY)
                for call in [call for call in answering if call.done()]:
                    answering.remove(call)
                    call.result()
            return look
        finally:
            await cancel(*answering)

    async def _take_up(self, look: Look) -> None:
        self.opened = True
        self._ctx._deadline.restart()
        self._ctx.published["waiting_for"] = "its agent's calls and reward at the gateway"
        turns = await self.recorded(look.calls)
        self._recorder.turns = list(turns.values())
        self._numbers |= {turn: number for number, turn in turns.items()}
        self._ctx._sampler.calls = max(turns, default=0)

    async def _answer(self, number: int, request: bytes) -> None:
        try:
            sampling = self._ctx._setting.sampling
            answer, turn = await completions.answer(completions.read_request(request), self._recorder, sampling)
        except RollstreamError as error:
            answer, turn = completions.refusal(502, "engine_error", describe(error)), None
        if turn:
            self._numbers[turn] = number
            record = _record_of(turn, self._numbers[turn.parent])
        else:
            record = _Record(FORMAT, filled=answer.body["error"]["code"] == "context_length_exceeded")
        await self.seat.answer(number, msgspec.json.encode(answer), msgspec.json.encode(record), sampled=bool(turn))

    async def recorded(self, calls: int) -> dict[int, Turn]:
        turns: dict[int, Turn] = {}
        for number, data in (await self.seat.turns(calls)).items():
            record = msgspec.json.decode(data, type=_Record)
            if record.format > FORMAT:
                raise FormatError(f"a recorded call has format {record.format} and this release reads up to {FORMAT}")
            if record.messages:
                turns[number] = _turn_of(record, turns[record.parent] if record.parent else None)
            elif record.filled and turns:
                turns[max(turns)].filled = True
        return turns


def _record_of(turn: Turn, parent: int) -> _Record:
    completion = turn.completion
    return _Record(
        FORMAT,
        parent=parent,
        messages=turn.messages[len(turn.parent.messages) if turn.parent else 0 :],
        tools=None if turn.parent else turn.tools,
        between=turn.between.astype("<i4").tobytes(),
        ids=completion.ids.astype("<i4").tobytes(),
        logprobs=completion.logprobs.astype("<f4").tobytes(),
        finish_reason=completion.finish_reason,
        spans=completion.spans,
        sampling=turn.sampling,
        text=turn.text,
    )


def _turn_of(record: _Record, parent: Turn | None) -> Turn:
    ids, logprobs = np.frombuffer(record.ids, "<i4"), np.frombuffer(record.logprobs, "<f4")
    return Turn(
        parent,
        [*(parent.messages if parent else ()), *record.messages],
        parent.tools if parent else record.tools,
        np.frombuffer(record.between, "<i4"),
        Completion(ids, logprobs, record.finish_reason, record.spans),
        record.sampling,
        record.text,
    )
