"""The pipeline's side of the store: it takes generated groups from the results stream, and returns verdicts."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise

import msgspec

from rollstream.errors import FormatError, RefusedError
from rollstream.store.blobs.blobs import Blobs
from rollstream.store.blobs.reference import INLINE_BYTES, Reference, size_of
from rollstream.store.client import RedisClient, StreamEntry, block
from rollstream.store.keys import Key
from rollstream.wire import Group, decode_group
from rollstream.wire.codec import Payload
from rollstream.wire.journal import GroupLayout, OutcomeName, Summary

_GROUP = "pipeline"


@dataclass(frozen=True, slots=True)
class Result:
    """One entry of the results stream: the committed payloads that together make a task's group."""

    id: str
    seq: int
    parts: list[Payload]
    """The payloads. Some may be references to blobs, until `Results.load` has replaced them."""
    blob: Reference | None = None
    """The blob that `Results.load` read, if that is the only payload."""

    @property
    def size(self) -> int:
        """The bytes of the payloads, with their blobs."""
        return sum(map(size_of, self.parts))

    @property
    def loaded(self) -> bool:
        """Whether none of the payloads is a reference."""
        return not any(map(Reference.parse, self.parts))

    def group(self) -> Group:
        """Decode the payloads and merge them into one group."""
        if not self.parts:
            raise FormatError("a result holds no samples")
        group, *others = map(decode_group, self.parts)
        for other in others:
            group.experiences += other.experiences
        group.experiences.sort(key=lambda experience: (experience.sample, experience.turn))
        return group


class Verdict(msgspec.Struct, omit_defaults=True):
    """The pipeline's decision on one result. `result` is that result's id."""

    result: str
    seq: int
    outcome: OutcomeName
    reason: str = ""
    traceback: str = ""
    summary: Summary | None = None
    layout: GroupLayout | None = None


class Results:
    """The results stream, which pipeline workers share as a Redis consumer group.

    Some commands are named in bytes, which makes redis-py return the raw reply. It would misread one that lists only
    ids.
    """

    def __init__(self, client: RedisClient) -> None:
        self._client, self._key, self._blobs = client, client.key(Key.RESULTS), Blobs(client)

    async def take(self, worker: str, count: int, wait: float) -> list[Result]:
        """Claim up to `count` results that no worker has had yet, waiting up to `wait` seconds for one."""
        read = ("XREADGROUP", "GROUP", _GROUP, worker, "COUNT", count, *block(wait), "STREAMS", self._key, ">")
        reply = await self._client.call(*read)
        return [_result(entry) for entry in reply[0][1]] if reply else []

    async def renew_claim(self, worker: str, ids: Sequence[str]) -> set[str]:
        """Renew the worker's claim on these results. Returns those that still need a verdict."""
        claimed = await self._client.call(b"XCLAIM", self._key, _GROUP, worker, 0, *ids, "JUSTID") if ids else []
        return {entry_id.decode() for entry_id in claimed}

    async def reclaim(self, worker: str, idle: float, count: int) -> list[str]:
        """Take over results whose claim is `idle` seconds old: a dead worker's, or those of a lost reply."""
        cursor, found = b"0-0", list[str]()
        while len(found) < count:
            claim = (b"XAUTOCLAIM", self._key, _GROUP, worker, int(idle * 1000), cursor, "COUNT", count - len(found))
            cursor, ids, *_ = await self._client.call(*claim, "JUSTID")
            found += (entry_id.decode() for entry_id in ids)
            if cursor == b"0-0":
                break
        return found

    async def get(self, result_id: str) -> Result | None:
        """Return a result by id, or None if it has had its verdict."""
        entries = await self._client.call("XRANGE", self._key, result_id, result_id)
        return _result(entries[0]) if entries else None

    async def load(self, result: Result) -> Result:
        """Return a result with its blobs in place of their references. Raises BlobGoneError if it has had a verdict."""
        blob = Reference.parse(result.parts[0]) if len(result.parts) == 1 else None
        return Result(result.id, result.seq, [await self._blobs.resolve(part) for part in result.parts], blob)

    async def crash_count(self, result_id: str) -> int:
        """Return the count that `set_crash_count` has stored for a result, or 0."""
        pending = await self._client.call(b"XPENDING", self._key, _GROUP, result_id, result_id, 1)
        return int(pending[0][3]) - 1 if pending else 0

    async def set_crash_count(self, worker: str, result_id: str, crash_count: int) -> None:
        """Store how many workers have died on a result.

        The number is kept as the entry's delivery count, and so is deleted with the entry.
        """
        await self._client.call(
            b"XCLAIM", self._key, _GROUP, worker, 0, result_id, "RETRYCOUNT", crash_count + 1, "JUSTID"
        )

    async def finish(self, verdicts: Sequence[tuple[Verdict, Payload]]) -> list[bool]:
        """Give results their outcomes, each with the payload to keep, if any. Returns which verdicts were accepted.

        Only the first verdict on a result is accepted. If Redis refuses the payloads, their groups are dead.
        """
        args = {"verdicts": [verdict for verdict, _ in verdicts]}
        payloads = [(payload, verdict.seq, INLINE_BYTES) for verdict, payload in verdicts]
        try:
            accepted = await self._blobs.run_with("tasks/finish", args, payloads)
        except RefusedError as error:
            dead = [Verdict(v.result, v.seq, "dead", str(error)) if payload else v for v, payload in verdicts]
            accepted = await self._client.run("tasks/finish", {"verdicts": dead}, [b""] * len(dead))
        return [bool(flag) for flag in accepted]

    async def finish_loaded(self, result: Result, verdict: Verdict, payload: Payload) -> None:
        """Give a loaded result its outcome. If the payload is much like the result's blob, send only the difference."""
        with suppress(RefusedError):
            if result.blob and await self._blobs.run_with_revision(
                "tasks/finish", {"verdicts": [verdict]}, payload, result.blob, result.parts[0]
            ):
                return
        await self.finish([(verdict, payload)])


def _result(entry: StreamEntry) -> Result:
    entry_id, fields = entry
    joined, ends = memoryview(fields[b"parts"]), accumulate(msgspec.msgpack.decode(fields[b"sizes"]), initial=0)
    return Result(entry_id.decode(), int(fields[b"seq"]), [joined[start:end] for start, end in pairwise(ends)])
