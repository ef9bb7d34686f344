"""Agent sessions: the samples that outside agents play through the gateway.

The gateway (`AgentSessions`) puts an agent's calls and its verdict in Redis. The runner that holds the sample's lease
(`AgentSession`) answers the calls there. A session is only that mailbox: the turns are in the sample's journal.
`lua/lib/sessions.lua` describes a session's states.
"""

import asyncio
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from rollstream.errors import FencedError, RollstreamError
from rollstream.store.client import RedisClient
from rollstream.store.keys import Key
from rollstream.wire import Task, decode_task
from rollstream.wire.leases import Lease

NAMED_GROUP_PREFIX = "gateway/"
"""The prefix of the id of a batch that holds one group which an agent named."""
COUNTS = ("opened", "calls", "rewarded", "failed", "expired", "cancelled")
_REMEMBER_SECONDS = 3600
"""Seconds for which the end of a sample is remembered, so that its reward can be posted again."""


class SampleGoneError(RollstreamError):
    """The error for a sample that takes no more calls. `ending` is `unknown`, `finished`, `expired` or `cancelled`."""

    def __init__(self, ending: bytes) -> None:
        super().__init__(ending.decode())
        self.ending = ending.decode()


class AgentVerdict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """An agent's verdict on its sample. If it has neither a reward nor an error, the config's reward scores it."""

    reward: float | list[float] | None = None
    per_turn: bool = False
    metrics: dict[str, float] = {}
    info: dict[str, Any] = {}
    error: str | None = None


class StoredVerdict(AgentVerdict):
    """A verdict as its runner reads it, with what no outside agent can set."""

    abandoned: bool = False
    """Whether the agent has stopped. The sample is then offered again at once, at the cost of no retry."""


@dataclass(frozen=True)
class OpenedSample:
    """A sample that an agent has opened: its index in its group, its batch's id and its task."""

    sample: int
    batch: str
    task: Task


@dataclass(frozen=True)
class SessionPoll:
    """A session's state, as its runner reads it."""

    state: str
    """The session's state: `offered`, `open` or `finished`."""
    calls: int
    """How many calls the agent has made."""
    requests: list[tuple[int, bytes]]
    """The number and request of each new call that has no answer yet."""
    verdict: bytes
    """The `StoredVerdict` as JSON, once the session has finished."""


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def queue_of(batch: str | None) -> str:
    """Return the queue in which a batch's samples are offered.

    A named group has a queue of its own, for the agents that name it. All other samples go to whichever agent asks.
    """
    return digest(batch.encode()) if batch and batch.startswith(NAMED_GROUP_PREFIX) else "any"


class AgentSessions:
    """The gateway's operations on a run's sessions, and the notifications that it and the runners wait on."""

    def __init__(self, client: RedisClient) -> None:
        self.client = client
        self._watchers: dict[bytes, set[asyncio.Event]] = {}
        self._watched = asyncio.Event()

    async def follow(self) -> None:
        """Read notifications and wake their watchers, for ever. It does not touch Redis before the first `watch`."""
        await self._watched.wait()
        after = b"0-0"
        while True:
            for entry_id, fields in await self.client.read(Key.OUTSIDE_NEWS, after, count=1024, wait=5):
                after = entry_id
                for event in self._watchers.get(fields[b"topic"], ()):
                    event.set()

    @contextmanager
    def watch(self, topic: str) -> Iterator[asyncio.Event]:
        """Yield an event that is set when a topic changes: a sample id, a session's name, or `offers:QUEUE`."""
        event, key = asyncio.Event(), topic.encode()
        self._watchers.setdefault(key, set()).add(event)
        self._watched.set()
        try:
            yield event
        finally:
            self._watchers[key].discard(event)
            if not self._watchers[key]:
                del self._watchers[key]

    async def open(self, sample_id: str, queue: str) -> OpenedSample | None:
        """Open the queue's oldest offered session under `sample_id`, or return None if there is none."""
        match await self.client.run("episodes/open", {"id": sample_id, "queue": queue}):
            case [b"ok", sample, batch, task]:
                return OpenedSample(sample, batch.decode(), decode_task(task))
            case [b"none"]:
                return None
            case other:
                raise SampleGoneError(other[0])

    async def call(self, sample_id: str, request: bytes, key: str, body_digest: str, repeat: bool) -> tuple[int, bytes]:
        """Add an agent's call, and return its number and its answer, which is empty until it has one.

        A call with a known idempotency `key` is not added again. Nor is a `repeat`, which joins the latest call that
        has the same `body_digest`.
        """
        args = {"id": sample_id, "key": key, "digest": body_digest, "repeat": repeat}
        number, answer, _ = await self._call(args, request)
        return number, answer

    async def answer_to(self, sample_id: str, number: int, seen: int | None = None) -> tuple[bytes, list[bytes]]:
        """Return a call's answer, which is empty until it has one, and until then its deltas after the first `seen`."""
        _, answer, deltas = await self._call({"id": sample_id, "number": number, "seen": seen})
        return answer, deltas

    async def _call(self, args: dict[str, Any], *request: bytes) -> list[Any]:
        code, *reply = await self.client.run("episodes/call", args, request)
        if code != b"ok":
            raise SampleGoneError(code)
        return list(reply)

    async def finish(self, sample_id: str, verdict: bytes, *, rewarded: bool, turns: int | None) -> tuple[str, int]:
        """Store an agent's verdict. Returns a code, and for the code `turns` the session's number of turns.

        The code is `ok`, `repeat` (the same verdict is there already), `conflict` (another one is), or `turns` (a
        rewarded session has no turns, or not as many as `turns` says).
        """
        args = {"id": sample_id, "digest": digest(verdict), "rewarded": rewarded, "turns": turns}
        code, *found = await self.client.run("episodes/finish", args, [verdict])
        if code not in (b"ok", b"repeat", b"conflict", b"turns"):
            raise SampleGoneError(code)
        return code.decode(), found[0] if found else 0

    async def open_ids(self, queue: str) -> list[str]:
        """Return the ids of a queue's samples that agents have opened and not finished."""
        sessions = map(msgspec.msgpack.decode, await self.client.call("HVALS", self.client.key(Key.OUTSIDE)))
        return [session["id"] for session in sessions if (session["state"], session["queue"]) == ("open", queue)]

    async def abandon(self, sample_ids: Iterable[str]) -> None:
        """Have those of these samples that are still open offered again, from their first call."""
        verdict = msgspec.json.encode(StoredVerdict(abandoned=True))
        for sample_id in sample_ids:
            with suppress(SampleGoneError):
                await self.finish(sample_id, verdict, rewarded=False, turns=None)

    async def sweep(self) -> None:
        """Remove the sessions whose samples are no longer pending, and forget sample ids that ended long ago."""
        cursor = "0"
        while True:
            reply = await self.client.run("episodes/sweep", {"cursor": cursor, "remember": _REMEMBER_SECONDS})
            if (cursor := reply.decode()) == "0":
                return

    async def counts(self) -> dict[str, int]:
        """Return how many sessions are on offer now, and the run's total of each of `COUNTS`."""
        values = await self.client.call("HMGET", self.client.key(Key.META), *(f"outside:{name}" for name in COUNTS))
        offered = await self.client.call("ZCARD", self.client.key(Key.OUTSIDE_OFFERS))
        return {"offered": offered} | {name: int(value or 0) for name, value in zip(COUNTS, values, strict=True)}


class AgentSession:
    """A runner's handle on one sample's session. Every write is fenced by the lease."""

    def __init__(self, client: RedisClient, lease: Lease, sample: int) -> None:
        self.client = client
        self.name = f"{lease.seq:015d}-{sample:04d}"  # Offers are sorted as text.
        self._args = {"name": self.name, "seq": lease.seq, "index": lease.index, "sample": sample}
        self._args |= {"token": lease.token, "queue": queue_of(lease.batch)}

    async def poll(self, seen: int) -> SessionPoll:
        """Return the session's state, with the unanswered requests after the first `seen` calls.

        If the sample has no session yet, this creates one and offers it to agents.
        """
        state, *rest = await self.client.run("episodes/poll", self._args | {"seen": seen})
        if state == b"fenced":
            raise FencedError("this attempt has lost its lease")
        return SessionPoll(state.decode(), rest[0], [(number, request) for number, request in rest[1]], rest[2])

    async def answer(self, number: int, answer: bytes, *, sampled: bool) -> None:
        """Store a call's answer. `sampled` is False if the call was refused."""
        await self.client.run("episodes/answer", self._args | {"number": number, "sampled": sampled}, [answer])

    async def add_delta(self, number: int, delta: bytes) -> None:
        """Store the next piece of a streamed reply, which is kept until the call has its answer."""
        await self.client.run("episodes/delta", self._args | {"number": number}, [delta])

    async def old_turns(self, numbers: Sequence[int]) -> dict[int, bytes]:
        """Return the turns that formats 1 and 2 of the keys kept beside these calls, by number."""
        fields = [f"{self.name}:turn:{number}" for number in numbers]
        found = await self.client.call("HMGET", self.client.key(Key.OUTSIDE_CALLS), *fields) if fields else []
        return {number: turn for number, turn in zip(numbers, found, strict=True) if turn}

    async def expire(self) -> bool:
        """End the session as expired, unless its agent has posted a reward. Returns whether it has ended."""
        return bool(await self.client.run("episodes/expire", self._args))
