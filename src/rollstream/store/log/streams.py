"""The log as far as Redis still holds it: the journal, the delivered groups, the steps and the readers' cursors."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

import msgspec

from rollstream.errors import FencedError
from rollstream.store.blobs.blobs import Blobs
from rollstream.store.client import RedisClient, number_of
from rollstream.store.keys import Key
from rollstream.wire.journal import Outcome, Record, Sealed

JOURNAL_TAIL = 20_000
"""How many archived records stay in Redis, for processes that cannot see the run's folder."""
_MIN_WATCH_INTERVAL = 0.02

_record: msgspec.msgpack.Decoder[Record] = msgspec.msgpack.Decoder(Record)


class Mark(NamedTuple):
    """A place in the log: the journal position, group offset and step that lie at or before it."""

    position: int = 0
    offset: int = 0
    step: int = 0


class CursorId(NamedTuple):
    """One rank of a named reader. The token tells the process that owns the rank from its earlier owners."""

    name: str
    rank: int
    world_size: int
    token: str


class RankCursor(NamedTuple):
    """Where one rank of a reader stands."""

    step: int
    offset: int
    handed: int
    """The last step that the rank has ever been handed, unless a rewind has superseded that."""


class ReplayError(Exception):
    """A claim that allows no replay was refused, since the reader has been past its step."""

    def __init__(self, rewound: int) -> None:
        self.rewound = rewound
        """The position of the run's latest rewind at the time."""


class Log:
    """The log's streams in Redis. `History` also reads what has been trimmed from them."""

    def __init__(self, client: RedisClient) -> None:
        self._client, self.blobs = client, Blobs(client)

    async def head(self) -> Mark:
        """Return the mark at the end of the log."""
        return await self._mark("position", "offset", "sealed")

    async def archived(self) -> Mark:
        """Return the mark up to which the log is archived."""
        return await self._mark("archived", "archived_offset", "archived_step")

    async def _mark(self, *names: str) -> Mark:
        values = await self._client.call("HMGET", self._client.key(Key.META), *names)
        return Mark(*(int(value or 0) for value in values))

    async def watch(self, longest: Callable[[], float] = lambda: 1) -> AsyncIterator[None]:
        """Yield now, then whenever the journal has grown, or after `longest()` seconds if it has not."""
        woke = 0.0
        while True:
            position = await self._client.counter("position")
            yield
            # A busy run's journal grows all the time, so watchers are rate-limited to keep their cost low.
            await asyncio.sleep(max(0, woke + _MIN_WATCH_INTERVAL - time.monotonic()))
            await self._client.read(Key.JOURNAL, position, count=1, wait=longest())
            woke = time.monotonic()

    async def records(self, after: int, count: int, wait: float = 0, *, whole: bool = False) -> list[Record]:
        """Return the records after position `after`. With `whole`, a dead task's outcome has its `payload`."""
        entries = await self._client.read(Key.JOURNAL, after, count=count, wait=wait)
        records = [_record.decode(fields[b"record"]) for _, fields in entries]
        for record, (_, fields) in zip(records, entries if whole else (), strict=False):
            if isinstance(record, Outcome):
                record.payload = fields.get(b"task", b"")
        return records

    async def recent_outcomes(self, count: int) -> list[Outcome]:
        """Return up to `count` of the latest outcomes, newest first and without their tracebacks."""
        packed = await self._client.run("log/recent", {"count": count})
        return [msgspec.msgpack.decode(record, type=Outcome) for record in packed]

    async def steps(self, after: int, count: int, wait: float = 0) -> list[Sealed]:
        entries = await self._client.read(Key.STEPS, after, count=count, wait=wait)
        return [msgspec.msgpack.decode(fields[b"record"], type=Sealed) for _, fields in entries]

    async def groups(self, after: int, count: int, wait: float = 0) -> dict[int, bytes]:
        """Return the delivered groups after offset `after`, by offset. Those that have left Redis are missing.

        Here and in the next two methods, a large group is a reference to its blob.
        """
        entries = await self._client.read(Key.EXPERIENCES, after, count=count, wait=wait)
        return {number_of(entry_id): fields[b"group"] for entry_id, fields in entries}

    async def groups_at(self, offsets: Sequence[int]) -> dict[int, bytes]:
        return await self._fetch(Key.EXPERIENCES, offsets)

    async def payloads(self, outcomes: Sequence[Outcome]) -> dict[int, bytes]:
        """Return the groups kept with these outcomes, by journal position. Those that have left Redis are missing."""
        positions = {outcome.offset: outcome.position for outcome in outcomes if outcome.offset}
        found = await self._fetch(Key.ASIDES, [o.position for o in outcomes if o.size and not o.offset])
        return found | {positions[offset]: group for offset, group in (await self.groups_at(list(positions))).items()}

    async def _fetch(self, stream: Key, numbers: Sequence[int]) -> dict[int, bytes]:
        """Read groups by entry number, with one command for each range of consecutive numbers."""
        ranges: list[list[int]] = []
        for number in sorted(numbers):
            if ranges and ranges[-1][1] == number - 1:
                ranges[-1][1] = number
            else:
                ranges.append([number, number])
        found = {}
        for first, last in ranges:
            for entry_id, fields in await self._client.call("XRANGE", self._client.key(stream), first, last):
                found[number_of(entry_id)] = fields[b"group"]
        return found

    async def request_archive(self) -> int:
        """Ask for all that has happened so far to be archived now. Returns the position that it will reach."""
        return int(await self._client.run("log/request_archive", {}))

    async def archive_request(self, after: bytes, wait: float) -> bytes:
        """Wait for an archive request later than `after`. Returns its id, or `after` if none came."""
        entries = await self._client.read(Key.ARCHIVE_REQUESTS, after, count=1, wait=wait)
        return entries[-1][0] if entries else after

    async def archive_due(self) -> tuple[bool, int]:
        """Return whether a flush is waiting for the archive, and the bytes of the groups not yet archived."""
        wanted, archived, size = await self._mark("archive_wanted", "archived", "unarchived_bytes")
        return wanted > archived, size

    async def mark_archived(self, after: int, end: Mark, records: Sequence[Record]) -> None:
        """Record that `records`, which lead from position `after` to `end`, are archived, and trim Redis to match."""
        outcomes = [record for record in records if isinstance(record, Outcome)]
        sizes = {
            "bytes": sum(outcome.size for outcome in outcomes),
            "aside_bytes": sum(outcome.size for outcome in outcomes if not outcome.offset),
        }
        args = {"after": after, "time": records[-1].time, "journal_tail": JOURNAL_TAIL}
        await self._client.run("log/archived", args | end._asdict() | sizes)

    async def awaited(self, reader: str) -> list[int]:
        """Return the last step that each rank of a reader has asked for."""
        return [rank.get("awaited", 0) for rank in await self._ranks(reader)]

    async def cursors(self, reader: str) -> list[tuple[int, int]]:
        """Return the step and the offset that each rank of a reader has acknowledged."""
        return [(rank["step"], rank["offset"]) for rank in await self._ranks(reader)]

    async def _ranks(self, reader: str) -> list[dict[str, int]]:
        found = await self._client.call("HGET", self._client.key(Key.READERS), reader)
        return list(msgspec.msgpack.decode(found)["ranks"]) if found else []

    async def move(
        self,
        cursor_id: CursorId,
        *,
        claim: bool = False,
        step: int | None = None,
        offset: int | None = None,
        awaited: int = 0,
        handed: int = 0,
        no_replay: bool = False,
    ) -> RankCursor:
        """Advance a reader's cursor, and return it.

        With `claim`, this process takes the rank over and may set the cursor anywhere. The previous owner's next move
        raises FencedError.
        """
        args = cursor_id._asdict() | {"claim": claim, "step": step, "offset": offset, "awaited": awaited}
        code, *cursor = await self._client.run("log/cursor", args | {"handed": handed, "no_replay": no_replay})
        if code == b"replay":
            raise ReplayError(*cursor)
        if code == b"fenced":
            raise FencedError(
                f"another process has opened reader {cursor_id.name!r} (rank {cursor_id.rank}) since this one did, "
                "or the run has been rewound or restored from the archive: to go on, open it again and load its saved "
                "state"
            )
        return RankCursor(*cursor)
