"""The `outside` workflow, whose sample an agent plays through the gateway.

The gateway only puts the agent's calls and its reward in Redis. This workflow answers the calls there, under an
ordinary lease and deadline. Each turn is in the sample's journal before its agent sees it, so another runner can go on.
"""

import asyncio
import secrets
from contextlib import suppress
from functools import partial

import msgspec

from rollstream.episodes.completions import complete
from rollstream.episodes.experiences import experiences
from rollstream.episodes.journal.entries import Returned
from rollstream.episodes.journal.journal import CURRENT_SCOPE, Scope
from rollstream.episodes.recorder import Recorder, Turn
from rollstream.episodes.turn_records import decode_turns, encode_refusal, encode_turn
from rollstream.errors import InputError, RollstreamError, describe
from rollstream.protocols.calls import Delta, ModelReply, Refusal, ReplyStart
from rollstream.protocols.mailbox import DeltaCodec, decode_call, encode_answer, has_images
from rollstream.store.episodes.agent_sessions import (
    NAMED_GROUP_PREFIX,
    AgentSession,
    SessionPoll,
    StoredVerdict,
)
from rollstream.util.aio import cancel, wait_for
from rollstream.wire import Experience, Task
from rollstream.workflows.context import Context

_POLL_INTERVAL = 5.0


async def outside(task: Task, ctx: Context) -> list[Experience]:
    """Offer the sample to agents, answer the calls of the one that opens it, and return the episode's experiences."""
    lease, store = ctx._attempt.lease, ctx._attempt.sessions
    if not lease or not store:
        raise InputError("the `outside` workflow waits for an agent at the gateway: start it with `rollstream up`")
    session, poll = AgentSession(store.client, lease, ctx.sample), None
    # A session that has its reward outlasts a failed attempt, and so must its turns.
    ctx._journal.keep = True
    # The deadline starts only when an agent opens the sample, since a task that no agent has asked for is not late. A
    # named group is the exception: its agents are here already, and must open all its samples in time.
    if not lease.batch.startswith(NAMED_GROUP_PREFIX):
        ctx._deadline.suspend()
    try:
        with store.watch(session.name) as changed:
            while not poll:
                episode = _Episode(session, ctx)
                poll = await episode.play(changed)
                if poll and msgspec.json.decode(poll.verdict, type=StoredVerdict).abandoned:
                    # The journal stays, and answers each call of the next agent that has the same prompt.
                    await session.expire()
                    poll, ctx._sampler.started = None, False
                    if not lease.batch.startswith(NAMED_GROUP_PREFIX):
                        ctx._deadline.suspend()
    except asyncio.CancelledError:
        if ctx.time_left > 0:
            raise
        with suppress(TimeoutError):
            ctx._journal.keep = not await asyncio.wait_for(session.expire(), 2)
        raise RollstreamError("its agent posted no reward" if episode.opened else "no agent opened it") from None
    verdict = msgspec.json.decode(poll.verdict, type=StoredVerdict)
    if verdict.error is not None:
        ctx._journal.keep = not await session.expire()
        raise RollstreamError(f"its agent gave up: {verdict.error}")
    turns = list((await _answered_turns(session, await session.poll(0), ctx)).values())
    return experiences(turns, verdict.reward, verdict.per_turn, verdict.metrics, verdict.info)


def _key(number: int) -> bytes:
    """Return the journal's key for an agent's call."""
    return b"call %d" % number


async def _answered_turns(session: AgentSession, poll: SessionPoll, ctx: Context) -> dict[int, Turn]:
    """Return the turns whose replies the agent can have seen, by call. `poll` has every request that is unanswered."""
    answered = sorted(set(range(1, poll.calls + 1)) - {number for number, _ in poll.requests})
    found = {number: record.value for number in answered if (record := ctx._journal.claim(_key(number)))}
    records = await session.old_turns([number for number in answered if not found.get(number)])
    if lost := [number for number in answered if not found.get(number) and number not in records]:
        raise RollstreamError(f"the journal lacks call {lost[0]} of its agent")
    return decode_turns({number: found.get(number) or records[number] for number in answered})


class _Episode:
    """A runner's in-memory state of one agent session. It is rebuilt after an outage of Redis."""

    def __init__(self, session: AgentSession, ctx: Context) -> None:
        self._session, self._ctx, self.opened = session, ctx, False
        self._recorder = Recorder(ctx._sampler, ctx._attempt.template_kwargs)
        self._call_numbers: dict[Turn | None, int] = {None: 0}

    async def play(self, changed: asyncio.Event) -> SessionPoll | None:
        """Answer calls, any number at once, until the agent's verdict comes.

        Returns None after an outage of Redis, which may have rolled back to before what is known here.
        """
        seen, answering, guard = 0, set[asyncio.Task[None]](), self._session.client.rollback_guard()

        def wake_on_error(call: asyncio.Task[None]) -> None:
            if not call.cancelled() and call.exception():
                changed.set()

        self._ctx.published["waiting_for"] = "an agent to open it at the gateway"
        unopened = self._ctx._attempt.unopened
        try:
            while (poll := await self._session.poll(seen)).state != "finished":
                if guard.tripped:
                    return None
                if poll.state == "offered":
                    unopened.add(self._ctx.sample)
                else:
                    unopened.discard(self._ctx.sample)
                if poll.state == "open" and not self.opened:
                    await self._attach(poll)
                for number, request in poll.requests:
                    answering.add(call := asyncio.create_task(self._answer(number, request)))
                    call.add_done_callback(wake_on_error)
                seen = poll.calls
                await wait_for(changed, _POLL_INTERVAL)
                for call in [call for call in answering if call.done()]:
                    answering.remove(call)
                    call.result()
            return poll
        finally:
            unopened.discard(self._ctx.sample)
            await cancel(*answering)

    async def _attach(self, poll: SessionPoll) -> None:
        """Start the deadline of a session that an agent has opened, and load the turns that are already recorded."""
        self.opened = True
        self._ctx._deadline.restart()
        self._ctx.published["waiting_for"] = "its agent's calls and reward at the gateway"
        turns = await _answered_turns(self._session, poll, self._ctx)
        self._recorder.restore(turns.values())
        self._call_numbers |= {turn: number for number, turn in turns.items()}
        self._ctx._sampler.started |= bool(turns)

    async def _answer(self, number: int, request: bytes) -> None:
        """Generate the reply to one call, or the rest of it, and answer the call once the journal has its turn."""
        journal, key = self._ctx._journal, _key(number)
        journal.claim(key)
        CURRENT_SCOPE.set(Scope(journal, key))
        try:
            answer, turn = await self._complete(number, request)
        except RollstreamError as error:
            answer, turn = Refusal(502, "engine_error", describe(error)), None
        if turn:
            self._call_numbers[turn] = number
            record = encode_turn(turn, self._call_numbers[turn.parent])
        else:
            record = encode_refusal([self._call_numbers[each] for each in self._recorder.turns if each.overflow])
        journal.add(Returned(key, b"", record))
        await journal.flush()
        await self._session.answer(number, encode_answer(answer), sampled=bool(turn))

    async def _complete(self, number: int, request: bytes) -> tuple[ModelReply | Refusal, Turn | None]:
        decode, deltas = partial(decode_call, request, secrets.token_hex(16)), DeltaCodec()

        async def add_delta(piece: ReplyStart | Delta) -> None:
            await self._session.add_delta(number, deltas.encode(piece))

        try:
            posted = await asyncio.to_thread(decode) if has_images(request) else decode()
        except InputError as error:
            return Refusal(400, "invalid_request", str(error)), None
        sampling, on_delta = self._ctx._attempt.sampling, add_delta if posted.stream else None
        return await complete(posted.call, self._recorder, sampling, on_delta, posted.reply_id)
