"""The log as far as Redis still holds it: the journal, the delivered groups, the steps and the readers' cursors."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import NamedTuple

import msgspec

from rollstream.errors import FencedError
from rollstream.store.client import RedisClient, number_of
from rollstream.store.keys import Key
from rollstream.wire.journal import Outcome, Record, Sealed

JOURNAL_TAIL = 20_000
_WATCH_GAP = 0.02

_record: msgspec.msgpack.Decoder[Record] = msgspec.msgpack.Decoder(Record)


class Mark(NamedTuple):
    """A place in the log: the journal position, group offset and step that lie at or before it."""

    position: int = 0
    offset: int = 0
    step: int = 0


class CursorId(NamedTuple):
    """One rank of a named reader. The token tells the process that holds it from those that held it before."""

    name: str
    rank: int
    world_size: int
    token: str


class Log:
    def __init__(self, client: RedisClient) -> None:
        self._client = client

    async def head(self) -> Mark:
        return await self._mark("position", "offset", "sealed")

    async def archived(self) -> Mark:
        return await self._mark("archived", "archived_offset", "archived_step")

    async def _mark(self, *names: str) -> Mark:
        return Mark(
            *(int(value or 0) for value in await self._client.call("HMGET", self._client.key(Key.META), *names))
        )

    async def watch(self, longest: Callable[[], float] = lambda: 1) -> AsyncIterator[None]:
        """Yield now, then whenever the journal has grown, or after `longest()` seconds if it has not."""
        woke = 0.0
        while True:
            position = await self._client.counter("position")
            yield
            # A busy run grows all the time: let its watchers cost it little.
            await asyncio.sleep(max(0, woke + _WATCH_GAP - time.monotonic()))
            await self._client.read(Key.JOURNAL, position, count=1, wait=longest())
            woke = time.monotonic()

    async def records(self, after: int, count: int, wait: float = 0, *, whole: bool = False) -> list[Record]:
        """With `whole`, a dead task's outcome has its `payload`."""
        entries = await self._client.read(Key.JOURNAL, after, count=count, wait=wait)
        records = [_record.decode(fields[b"record"]) for _, fields in entries]
        for record, (_, fields) in zip(records, entries if whole else (), strict=False):
            if isinstance(record, Outcome):
                record.payload = fields.get(b"task", b"")
        return records

    async def steps(self, after: int, count: int, wait: float = 0) -> list[Sealed]:
        entries = await self._client.read(Key.STEPS, after, count=count, wait=wait)
        return [msgspec.msgpack.decode(fields[b"record"], type=Sealed) for _, fields in entries]

    async def groups(self, after: int, count: int, wait: float = 0) -> dict[int, bytes]:
        """Delivered groups by offset. Those that have left Redis are missing."""
        entries = await self._client.read(Key.EXPERIENCES, after, count=count, wait=wait)
        return {number_of(entry_id): fields[b"group"] for entry_id, fields in entries}

    async def groups_at(self, offsets: Sequence[int]) -> dict[int, bytes]:
        return await self._fetch(Key.EXPERIENCES, offsets)

    async def payloads(self, outcomes: Sequence[Outcome]) -> dict[int, bytes]:
        """The groups kept with these outcomes, by journal position. Those that have left Redis are missing."""
        positions = {outcome.offset: outcome.position for outcome in outcomes if outcome.offset}
        found = await self._fetch(Key.ASIDES, [o.position for o in outcomes if o.size and not o.offset])
        return found | {positions[offset]: group for offset, group in (await self.groups_at(list(positions))).items()}

    async def _fetch(self, stream: Key, numbers: Sequence[int]) -> dict[int, bytes]:
        runs: list[list[int]] = []
        for number in sorted(numbers):
            if runs and runs[-1][1] == number - 1:
                runs[-1][1] = number
            else:
                runs.append([number, number])
        found = {}
        for first, last in runs:
            for entry_id, fields in await self._client.call("XRANGE", self._client.key(stream), first, last):
                found[number_of(entry_id)] = fields[b"group"]
        return found

    async def request_archive(self) -> int:
        """Ask for all that has happened so far to be archived now. Returns the position that it will reach."""
        return int(await self._client.run("log/request_archive", {}))

    async def archive_request(self, after: bytes, wait: float) -> bytes:
        """Wait for a request later than `after`. Returns the latest one's id."""
        entries = await self._client.read(Key.ARCHIVE_REQUESTS, after, count=1, wait=wait)
        return entries[-1][0] if entries else after

    async def archive_due(self) -> tuple[bool, int]:
        """Whether someone waits for the archive, and the bytes that it lacks."""
        wanted, archived, size = await self._mark("archive_wanted", "archived", "unarchived_bytes")
        return wanted > archived, size

    async def mark_archived(self, after: int, end: Mark, records: Sequence[Record]) -> None:
        """Note that `records`, which lead from position `after` to `end`, are safe in the archive."""
        outcomes = [record for record in records if isinstance(record, Outcome)]
        sizes = {
            "bytes": sum(outcome.size for outcome in outcomes),
            "aside_bytes": sum(outcome.size for outcome in outcomes if not outcome.offset),
        }
        args = {"after": after, "time": records[-1].time, "journal_tail": JOURNAL_TAIL}
        await self._client.run("log/archived", args | end._asdict() | sizes)

    async def awaited(self, reader: str) -> list[int]:
        """The last step that each rank of a reader has asked for."""
        found = await self._client.call("HGET", self._client.key(Key.READERS), reader)
        return [rank.get("awaited", 0) for rank in msgspec.msgpack.decode(found)["ranks"]] if found else []

    async def move(
        self,
        cursor_id: CursorId,
        *,
        claim: bool = False,
        step: int | None = None,
        offset: int | None = None,
        awaited: int = 0,
    ) -> tuple[int, int]:
        """Advance a reader's cursor, or with `claim` take its seat and set it. Returns its (step, offset)."""
        args = cursor_id._asdict() | {"claim": claim, "step": step, "offset": offset, "awaited": awaited}
        code, *cursor = await self._client.run("log/cursor", args)
        if code == b"fenced":
            raise FencedError(
                f"another process has opened reader {cursor_id.name!r} (rank {cursor_id.rank}) since this one did, or Redis has "
                "been restored from the archive: to go on, open it again and load its saved state"
            )
        return cursor[0], cursor[1]
