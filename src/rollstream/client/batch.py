"""A submitted batch: wait for it, follow its tasks, or cancel it."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

from rollstream.errors import InputError
from rollstream.monitoring.reduce import of_batch
from rollstream.monitoring.waiting import Wait
from rollstream.store import Store
from rollstream.store.log.history import History
from rollstream.store.tasks.batches import BatchRecord
from rollstream.util.bridge import Bridge
from rollstream.wire.journal import Outcome, Retried


@dataclass(frozen=True)
class BatchStatus:
    id: str
    submitted: int
    pending: int
    outcomes: dict[str, int]
    metrics: dict[str, float]
    closed: str | None
    """Why it closed, once it has: `complete` where every task has its outcome."""


class AsyncBatch:
    def __init__(self, store: Store, history: History, batch_id: str) -> None:
        self._store, self._history, self.id = store, history, batch_id

    async def _record(self) -> BatchRecord:
        if not (record := await self._store.batches.get(self.id)):
            raise InputError(f"there is no batch {self.id!r}; if Redis has lost its data since, submit it again")
        if record.lost:
            raise InputError(f"Redis lost {record.lost} unfinished tasks of batch {self.id!r}: submit it again, whole")
        return record

    async def status(self) -> BatchStatus:
        record = await self._record()
        outcomes = dict(sorted(record.outcomes.items()))
        return BatchStatus(self.id, record.size, record.pending, outcomes, of_batch(record.metrics), record.closed)

    async def wait(self, timeout: float | None = None) -> BatchStatus:
        """Wait until the batch closes. A timeout raises TimeoutError and loses nothing."""
        wait = Wait(self._store, f"batch {self.id!r}", timeout, self.id)
        async for _ in self._store.log.watch(lambda: wait.slice):
            status = await self.status()
            # A complete batch is open again while a dead task of it is retried.
            if status.closed and not (status.closed == "complete" and status.pending):
                break
            await wait.check()
        return status

    async def outcomes(self, timeout: float | None = None) -> AsyncIterator[Outcome]:
        """Each task's outcome as it comes, late ones too, with its metrics and without its tokens."""
        record, wait = await self._record(), Wait(self._store, f"batch {self.id!r}", timeout, self.id)
        position, left, known = record.position, record.size, (await self._store.log.head()).position
        while left or position < known:
            if not (entries := await self._history.records(position, wait.slice)):
                await self._record()  # Raises if Redis has lost it meanwhile.
            for entry in entries:
                position = entry.position
                if isinstance(entry, Outcome | Retried) and entry.batch == self.id:
                    left += 1 if isinstance(entry, Retried) else -1
                    if isinstance(entry, Outcome):
                        yield entry
            if left:
                await wait.check()

    async def cancel(self, reason: str = "cancelled") -> None:
        """Close the batch, and cancel those of its tasks that are queued or running."""
        await self._store.batches.cancel(self.id, reason)


class Batch:
    """The blocking form of `AsyncBatch`."""

    def __init__(self, inner: AsyncBatch, bridge: Bridge) -> None:
        self._inner, self._bridge, self.id = inner, bridge, inner.id

    def status(self) -> BatchStatus:
        return self._bridge.run(self._inner.status())

    def wait(self, timeout: float | None = None) -> BatchStatus:
        return self._bridge.run(self._inner.wait(timeout))

    def outcomes(self, timeout: float | None = None) -> Iterator[Outcome]:
        return self._bridge.iterate(self._inner.outcomes(timeout))

    def cancel(self, reason: str = "cancelled") -> None:
        self._bridge.run(self._inner.cancel(reason))
