"""Samples that outside agents play: the gateway's side, and that of the runner which holds the lease."""

import asyncio
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec

from rollstream.errors import FencedError, RollstreamError
from rollstream.store.client import RedisClient
from rollstream.store.keys import Key
from rollstream.wire import Task, decode_task
from rollstream.wire.leases import Lease

NAMED_GROUP_PREFIX = "gateway/"
"""Starts the id of a batch that holds a group which an agent named."""
COUNTS = ("opened", "calls", "rewarded", "failed", "expired", "cancelled")
REMEMBER = 3600
"""Seconds for which the end of a sample is remembered, so that its reward can be posted again."""


class SampleGoneError(RollstreamError):
    """The sample takes no more calls. `ending` is `unknown`, `finished`, `expired` or `cancelled`."""

    def __init__(self, ending: bytes) -> None:
        super().__init__(ending.decode())
        self.ending = ending.decode()


class AgentVerdict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """How an agent ends its sample. With neither a reward nor an error, the config's reward scores it."""

    reward: float | list[float] | None = None
    per_turn: bool = False
    metrics: dict[str, float] = {}
    info: dict[str, Any] = {}
    error: str | None = None


@dataclass(frozen=True)
class OpenedSample:
    sample: int
    batch: str
    task: Task


@dataclass(frozen=True)
class SessionPoll:
    state: str
    """`offered`, `open` or `finished`."""
    calls: int
    requests: list[tuple[int, bytes]]
    """The calls that have no answer yet."""
    verdict: bytes


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def queue_of(batch: str | None) -> str:
    """A named group's samples are only for those who name it. All others are for whoever asks."""
    return digest(batch.encode()) if batch and batch.startswith(NAMED_GROUP_PREFIX) else "any"


class AgentSessions:
    def __init__(self, client: RedisClient) -> None:
        self.client = client
        self._watchers: dict[bytes, set[asyncio.Event]] = {}
        self._watched = asyncio.Event()

    async def follow(self) -> None:
        """Wake the watchers, for ever. It does not touch Redis before there is one."""
        await self._watched.wait()
        after = b"0-0"
        while True:
            for entry_id, fields in await self.client.read(Key.OUTSIDE_NEWS, after, count=1024, wait=5):
                after = entry_id
                for event in self._watchers.get(fields[b"topic"], ()):
                    event.set()

    @contextmanager
    def watch(self, topic: str) -> Iterator[asyncio.Event]:
        """An event that is set on news of a sample's id, a seat's name, or `offers:` and a queue."""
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
        """Take the oldest offer, if there is one."""
        match await self.client.run("episodes/open", {"id": sample_id, "queue": queue}):
            case [b"ok", sample, batch, task]:
                return OpenedSample(sample, batch.decode(), decode_task(task))
            case [b"none"]:
                return None
            case other:
                raise SampleGoneError(other[0])

    async def call(self, sample_id: str, request: bytes, key: str, repeat: bool) -> tuple[int, bytes]:
        """Returns the call's number, and its answer if it has one. A `repeat` joins the last with the same request."""
        args = {"id": sample_id, "key": key, "digest": digest(request), "repeat": repeat}
        return await self._call(args, request)

    async def answer_to(self, sample_id: str, number: int) -> bytes:
        return (await self._call({"id": sample_id, "number": number}))[1]

    async def _call(self, args: dict[str, Any], *request: bytes) -> tuple[int, bytes]:
        code, *reply = await self.client.run("episodes/call", args, request)
        if code != b"ok":
            raise SampleGoneError(code)
        return reply[0], reply[1]

    async def finish(self, sample_id: str, verdict: bytes, *, rewarded: bool, turns: int | None) -> tuple[str, int]:
        """Returns `ok`, `repeat` or `conflict`; or `turns` and their number, where that is 0 or not as given."""
        args = {"id": sample_id, "digest": digest(verdict), "rewarded": rewarded, "turns": turns}
        code, *found = await self.client.run("episodes/finish", args, [verdict])
        if code not in (b"ok", b"repeat", b"conflict", b"turns"):
            raise SampleGoneError(code)
        return code.decode(), found[0] if found else 0

    async def sweep(self) -> None:
        cursor = "0"
        while (
            cursor := (await self.client.run("episodes/sweep", {"cursor": cursor, "remember": REMEMBER})).decode()
        ) != "0":
            pass

    async def counts(self) -> dict[str, int]:
        values = await self.client.call("HMGET", self.client.key(Key.META), *(f"outside:{name}" for name in COUNTS))
        offered = await self.client.call("ZCARD", self.client.key(Key.OUTSIDE_OFFERS))
        return {"offered": offered} | {name: int(value or 0) for name, value in zip(COUNTS, values, strict=True)}


class AgentSession:
    """One sample, for the runner. Every write is fenced by the lease."""

    def __init__(self, client: RedisClient, lease: Lease, sample: int) -> None:
        self.client = client
        self.name = f"{lease.seq:015d}-{sample:04d}"  # Offers are sorted as text.
        self._args = {"name": self.name, "seq": lease.seq, "index": lease.index, "sample": sample}
        self._args |= {"token": lease.token, "queue": queue_of(lease.batch)}

    async def poll(self, seen: int) -> SessionPoll:
        """Offer it, unless that has been done. `seen` is how many calls the caller knows of."""
        state, *rest = await self.client.run("episodes/poll", self._args | {"seen": seen})
        if state == b"fenced":
            raise FencedError("this attempt has lost its lease")
        return SessionPoll(state.decode(), rest[0], [(number, request) for number, request in rest[1]], rest[2])

    async def answer(self, number: int, answer: bytes, turn: bytes, *, sampled: bool) -> None:
        await self.client.run("episodes/answer", self._args | {"number": number, "sampled": sampled}, [answer, turn])

    async def turns(self, calls: int) -> dict[int, bytes]:
        """What is on record of each call that has been answered."""
        fields = [f"{self.name}:turn:{number}" for number in range(1, calls + 1)]
        found = await self.client.call("HMGET", self.client.key(Key.OUTSIDE_CALLS), *fields) if fields else []
        return {number: turn for number, turn in enumerate(found, 1) if turn}

    async def leave(self) -> None:
        await self.client.run("episodes/expire", self._args)
