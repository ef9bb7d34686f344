"""Reads the whole log, wherever each part now is: Redis first, and the archive for what has been trimmed from it."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from rollstream.errors import UnavailableError, WaitTimeoutError
from rollstream.store.blobs.blobs import BlobGoneError
from rollstream.store.blobs.reference import size_of
from rollstream.store.log.archive import Archive, Segment
from rollstream.store.log.streams import Log
from rollstream.wire.codec import Payload
from rollstream.wire.journal import Outcome, Record, Sealed

_PAGE = 256
_PAGE_BYTES = 32 << 20


class History:
    """A reader of journal records, steps and groups. Without `run_dir` it can read only what Redis still has."""

    def __init__(self, log: Log, run_dir: Path | None) -> None:
        self._log, self._archive = log, Archive(run_dir) if run_dir else None

    def _segment(self, field: str, number: int) -> Segment:
        segment = self._archive and self._archive.find(field, number)
        if not segment:
            where = f"is not in {self._archive.folder}" if self._archive else "its folder is unknown here"
            raise UnavailableError(
                f"{field} {number} has left Redis for the run's archive, and {where}: "
                "run this where the run's folder can be seen, or check that folder with `rollstream verify CONFIG`"
            )
        return segment

    async def records(self, after: int, wait: float = 0, *, whole: bool = False) -> list[Record]:
        """Return a page of the records that follow position `after`. It is empty only if there are none yet.

        With `whole`, a dead task's outcome is sure to have its `payload`.
        """
        records = await self._log.records(after, _PAGE, wait, whole=whole)
        if not records or records[0].position == after + 1:
            return records
        return [record for record in self._segment("position", after + 1).records if record.position > after]

    async def step(self, number: int, wait: float = 0) -> Sealed | None:
        """Return a step's record, or None if it is still not sealed after a wait of up to `wait` seconds."""
        steps = await self._log.steps(number - 1, 1)
        if not steps:
            # Read again even where the head has passed it: it may have been sealed since the first read.
            sealed = (await self._log.head()).step >= number
            steps = await self._log.steps(number - 1, 1, 0 if sealed else wait)
            if not steps and not sealed:
                return None
        if steps and steps[0].step == number:
            return steps[0]
        return next(r for r in self._segment("step", number).records if isinstance(r, Sealed) and r.step == number)

    async def _resolved(self, payloads: Mapping[int, bytes]) -> dict[int, Payload]:
        """Replace references by their blobs, and leave out any group that has meanwhile left Redis."""
        found = {}
        for number, payload in payloads.items():
            with suppress(BlobGoneError):
                found[number] = await self._log.blobs.resolve(payload)
        return found

    async def groups_at(self, offsets: Sequence[int]) -> list[Payload]:
        """Return the encoded groups that were delivered at these offsets."""
        return await self._with_archived(offsets, await self._log.groups_at(offsets))

    async def _with_archived(self, offsets: Sequence[int], in_redis: Mapping[int, bytes]) -> list[Payload]:
        found = await self._resolved(in_redis)
        missing = set(offsets) - found.keys()
        while missing:
            segment = self._segment("offset", min(missing))
            for outcome, payload in segment.payloads([kept for kept in segment.kept if kept.offset in missing]):
                found[outcome.offset] = payload
                missing.remove(outcome.offset)
        return [found[offset] for offset in offsets]

    async def groups(self, after: int, count: int, wait: float = 0) -> list[Payload]:
        """Return a page of the delivered groups that follow offset `after`: up to `count`, and fewer if they are large.

        It is empty only if there are none yet.
        """
        found = await self._log.groups(after, count)
        if not found:
            # Read again even where the head has passed it: the group may have been delivered since the first read.
            delivered = (await self._log.head()).offset > after
            found = await self._log.groups(after, count, 0 if delivered else wait)
            if not found and not delivered:
                return []
        if after + 1 not in found:
            last = min(after + count, self._segment("offset", after + 1).end.offset)
            return await self.groups_at(range(after + 1, last + 1))
        page, size = dict[int, bytes](), 0
        while size < _PAGE_BYTES and (offset := after + len(page) + 1) in found:
            page[offset] = found[offset]
            size += size_of(found[offset])
        return await self._with_archived(list(page), page)

    async def payloads(self, outcomes: Sequence[Outcome]) -> list[Payload]:
        """Return the encoded groups that were kept with these outcomes."""
        found = await self._resolved(await self._log.payloads(outcomes))
        while missing := [outcome for outcome in outcomes if outcome.position not in found]:
            segment = self._segment("position", missing[0].position)
            inside = [o for o in missing if segment.start.position < o.position <= segment.end.position]
            found |= {outcome.position: payload for outcome, payload in segment.payloads(inside)}
        return [found[outcome.position] for outcome in outcomes]

    async def replay(self, after: int = 0) -> AsyncIterator[list[Record]]:
        """Yield every record from position `after` to the present, a page at a time."""
        end = (await self._log.head()).position
        while after < end and (records := await self.records(after)):
            yield [record for record in records if record.position <= end]
            after = records[-1].position

    async def flush(self, timeout: float) -> None:
        """Return once the archive holds all that has happened so far."""
        position, deadline = await self._log.request_archive(), time.monotonic() + timeout
        asked_at = time.monotonic()
        while (await self._log.archived()).position < position:
            if time.monotonic() > asked_at + 1:  # A failover may have lost the request, and records before it.
                position, asked_at = min(position, await self._log.request_archive()), time.monotonic()
            if time.monotonic() > deadline:
                raise WaitTimeoutError(f"the archive was not written within {timeout:g} s: is a pipeline running?")
            await asyncio.sleep(0.01)
