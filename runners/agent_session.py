"""The `outside` workflow: a sample that an agent plays through the gateway.

The gateway only puts calls and the reward in Redis. This answers them there, under an ordinary lease and deadline.
Every turn is on record before its agent sees it, so another runner can take the episode up where it was.
"""

import asyncio
from contextlib import suppress

import msgspec

from rollstream.episodes.completions import complete
from rollstream.episodes.experiences import experiences
from rollstream.episodes.recorder import Recorder, Turn
from rollstream.episodes.turn_records import decode_turns, encode_refusal, encode_turn
from rollstream.errors import InputError, RollstreamError, describe
from rollstream.protocols import openai_chat
from rollstream.store.episodes.agent_sessions import NAMED, Look, Seat, Verdict
from rollstream.util.aio import cancel, wait_for
from rollstream.wire import Experience, Task
from rollstream.workflows.context import Context

_LOOK_EVERY = 5.0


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
    turns = list(decode_turns(await seat.turns(look.calls)).values())
    return experiences(turns, verdict.reward, verdict.per_turn, verdict.metrics, verdict.info)


class _Episode:
    def __init__(self, seat: Seat, ctx: Context) -> None:
        self._seat, self._ctx, self.opened = seat, ctx, False
        self._recorder = Recorder(ctx._sampler)
        self._numbers: dict[Turn | None, int] = {None: 0}

    async def play(self, news: asyncio.Event) -> Look | None:
        """Answer calls, any number at once, until the agent's verdict comes.

        Returns None after an outage of Redis, which may have rolled back to before what is known here.
        """
        seen, answering, outages = 0, set[asyncio.Task[None]](), self._seat.link.outages

        def wake_on_error(call: asyncio.Task[None]) -> None:
            if not call.cancelled() and call.exception():
                news.set()

        self._ctx.published["waiting_for"] = "an agent to open it at the gateway"
        try:
            while (look := await self._seat.look(seen)).state != "finished":
                if self._seat.link.outages != outages:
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
        turns = decode_turns(await self._seat.turns(look.calls))
        self._recorder.turns = list(turns.values())
        self._numbers |= {turn: number for number, turn in turns.items()}
        self._ctx._sampler.calls = max(turns, default=0)

    async def _answer(self, number: int, request: bytes) -> None:
        try:
            sampling = self._ctx._setting.sampling
            answer, turn = await complete(openai_chat.read_request(request), self._recorder, sampling)
        except RollstreamError as error:
            answer, turn = openai_chat.refusal(502, "engine_error", describe(error)), None
        if turn:
            self._numbers[turn] = number
            record = encode_turn(turn, self._numbers[turn.parent])
        else:
            record = encode_refusal(filled=answer.body["error"]["code"] == "context_length_exceeded")
        await self._seat.answer(number, msgspec.json.encode(answer), record, sampled=bool(turn))
