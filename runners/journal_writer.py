"""Keeps the journals of a runner's samples in Redis. Writes trail behind the samples, and many share one script."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from rollstream.episodes.journal.entries import Entry, Totals, decode_batches, encode_batch
from rollstream.episodes.journal.journal import Journal, Record
from rollstream.errors import FencedError, RollstreamError
from rollstream.runners.sample import Sample
from rollstream.store.blobs.reference import SCRIPT_BYTES
from rollstream.store.episodes.journals import Journals, JournalWrite, WriteCode
from rollstream.wire.leases import Lease

_SLOW_WRITE = 1.0
"""Seconds after which a wait for Redis is an outage, which stops the clock of the sample that waits."""


class DurableJournal(Journal):
    """The journal of a sample on a runner, with how much of it Redis has."""

    batches = 0
    """How many batches of this episode Redis has confirmed."""
    advanced = False
    """Whether what Redis has confirmed is further than any earlier attempt got."""
    _furthest_before = 0
    _written = 0
    """How many of the entries Redis has confirmed."""
    _whole = False
    """Whether the next batch must have all the entries, because Redis has lost some."""

    def __init__(self, lease: Lease, sample: Sample, writer: "JournalWriter", on_fenced: Callable[[], None]) -> None:
        super().__init__(sample.clock, lease.token, sample.number)
        self._lease, self._sample, self._writer, self._on_fenced = lease, sample, writer, on_fenced

    async def open(self) -> None:
        try:
            with self.clock.waiting():
                stored = await self._writer.journals.read(self._lease, self._sample.number)
        except FencedError:
            self._on_fenced()
            await asyncio.Future()
            raise
        self._origin, self.episode = stored.origin, stored.episode
        totals, entries = Totals(), list[Entry]()
        for totals, more in decode_batches(stored.data):  # noqa: B007
            entries += more
        self.batches, self._written, self._furthest_before = stored.batches, len(entries), totals.furthest
        self.loaded = stored.batches > 0
        self._load(totals, entries)

    @property
    def closed(self) -> bool:
        return self._sample.is_over

    async def flush(self) -> None:
        if self.closed:
            raise RollstreamError(
                "a recorded step cannot begin, since its sample is over. A task that serves several samples belongs to "
                "the one that started it, so call ctx.step in each workflow instead"
            )
        written = self._writer.write(self)
        # The usual write counts against the deadline, or a loop of steps would hardly use up its time.
        if not (await asyncio.wait([written], timeout=_SLOW_WRITE))[0]:
            with self.clock.waiting():
                await asyncio.wait([written])
        written.result()

    def flush_soon(self) -> None:
        if not self.closed:
            self._writer.write(self)

    def is_due(self, started_before: float) -> bool:
        """Return whether there is anything to write. A sample that is too young for that waits, unless it has begun."""
        is_old = self.batches > 0 or (self._sample.started or time.monotonic()) <= started_before
        return is_old and len(self.entries) > self._written

    def discard(self) -> None:
        """End the episode of a sample that has failed, so that its retry starts afresh."""
        if not self.keep:
            self._new_episode({})

    def _stop_sample(self) -> None:
        self._sample.stop()

    def _new_episode(self, records: dict[bytes, Record]) -> None:
        super()._new_episode(records)
        self.batches, self._written, self._whole, self.cleanup = 0, 0, False, None
        self._writer.write(self)

    def next_batch(self) -> "tuple[JournalWrite, bytes, Callable[[WriteCode], bool]]":
        """Return the next write, its data, and a function that takes its code and says whether it is settled."""
        lease, count, progress = self._lease, len(self.entries), self.progress
        self.totals.furthest = max(self.totals.furthest, progress)
        write = JournalWrite(lease.seq, lease.index, lease.token, self._sample.number, self.episode, self.batches + 1)
        write.whole, write.versions, write.cleanup = self._whole, sorted(self.versions), self.cleanup

        def settle(code: WriteCode) -> bool:
            if code == "fenced":
                if not self._sample.done:  # One that has ended may have been committed since.
                    self._on_fenced()
            elif write.episode == self.episode:
                self._whole, self._written = (True, 0) if code == "gap" else (False, count)
                self.batches += code == "ok"
                self.advanced |= code == "ok" and progress > self._furthest_before
            return code != "gap"

        return write, encode_batch(self.totals, self.entries[self._written :]), settle


class JournalWriter:
    """Writes a runner's journals, one script at a time, so that each journal's batches arrive in order."""

    def __init__(self, journals: Journals) -> None:
        self.journals = journals
        self._queue: dict[DurableJournal, asyncio.Future[None]] = {}
        self._sending: list[asyncio.Future[None]] = []
        self._has_work = asyncio.Event()

    def write(self, journal: DurableJournal) -> "asyncio.Future[None]":
        """Queue a journal's new entries. The future ends once Redis has them, and is cancelled if it never will."""
        if journal not in self._queue:
            self._queue[journal] = asyncio.get_running_loop().create_future()
            self._has_work.set()
        return self._queue[journal]

    async def flush(self) -> None:
        """Wait for every write that has been queued so far."""
        if pending := [*self._sending, *self._queue.values()]:
            await asyncio.wait(pending)

    async def run(self) -> None:
        while await self._has_work.wait():
            taken, size = [], 0
            while self._queue and size < SCRIPT_BYTES:
                journal = next(iter(self._queue))
                written = self._queue.pop(journal)
                write, data, settle = journal.next_batch()
                taken.append((journal, written, settle, (write, data)))
                size += len(data)
            if not self._queue:
                self._has_work.clear()
            self._sending = [written for _, written, _, _ in taken]
            codes = await self.journals.append([batch for *_, batch in taken])
            for (journal, written, settle, _), code in zip(taken, codes, strict=True):
                if not settle(code):
                    self.write(journal).add_done_callback(partial(_pass_on, written))
                elif code == "fenced":
                    written.cancel()
                else:
                    written.set_result(None)


def _pass_on(earlier: "asyncio.Future[None]", later: "asyncio.Future[None]") -> None:
    earlier.cancel() if later.cancelled() else earlier.set_result(None)
