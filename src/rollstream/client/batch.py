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
from rollstream.util.formatting import counted
from rollstream.wire import Group, decode_group
from rollstream.wire.journal import Lost, Outcome, Retried, Rewound


@dataclass(frozen=True)
class BatchStatus:
    """The progress of a batch at one moment."""

    id: str
    """The batch's id."""
    submitted: int
    """The number of tasks in the batch."""
    pending: int
    """The number of tasks that have no outcome yet."""
    outcomes: dict[str, int]
    """The number of tasks with each outcome, such as `delivered` or `dead`."""
    metrics: dict[str, float]
    """The metrics of the finished tasks, such as `reward`, with each task weighing the same."""
    closed: str | None
    """Why the batch closed, or None while it is open. It is `complete` if every task had its outcome by then."""


class AsyncBatch:
    """The asyncio twin of `Batch`. Use `async for` with `outcomes` and `groups`, and await the other methods."""

    def __init__(self, store: Store, history: History, batch_id: str) -> None:
        self._store, self._history = store, history
        self.id: str = batch_id
        """The batch's id."""

    async def _record(self) -> BatchRecord:
        if not (record := await self._store.batches.get(self.id)):
            raise InputError(f"there is no batch {self.id!r}; if the run has lost it since, submit it again")
        if record.lost:
            lost = counted(record.lost, "task")
            raise InputError(f"the run has lost {lost} of batch {self.id!r}: submit it again, whole, or cancel it")
        return record

    def _wait(self, record: BatchRecord, timeout: float | None) -> Wait:
        return Wait(self._store, f"batch {self.id!r}", timeout, self.id, for_training=record.kind == "train")

    async def status(self) -> BatchStatus:
        """Return the batch's progress. See `Batch.status`."""
        record = await self._record()
        outcomes = dict(sorted(record.outcomes.items()))
        return BatchStatus(self.id, record.size, record.pending, outcomes, of_batch(record.metrics), record.closed)

    async def wait(self, timeout: float | None = None) -> BatchStatus:
        """Wait until the batch closes. See `Batch.wait`."""
        wait = self._wait(await self._record(), timeout)
        async for _ in self._store.log.watch(lambda: wait.read_timeout):
            status = await self.status()
            # A complete batch has pending tasks again while one of its dead tasks is retried.
            if status.closed and not (status.closed == "complete" and status.pending):
                break
            await wait.check()
        return status

    async def outcomes(self, timeout: float | None = None) -> AsyncIterator[Outcome]:
        """Yield each task's outcome. See `Batch.outcomes`."""
        record = await self._record()
        wait = self._wait(record, timeout)
        position, left, head = record.position, record.size - record.earlier, (await self._store.log.head()).position
        while left or position < head:
            if not (entries := await self._history.records(position, wait.read_timeout)):
                await self._record()  # This raises if Redis has lost the batch meanwhile.
            for entry in entries:
                position = entry.position
                if isinstance(entry, Outcome) and entry.batch == self.id:
                    left -= 1
                    yield entry
                elif isinstance(entry, Retried | Lost) and entry.batch == self.id:
                    left += isinstance(entry, Retried) or entry.again
                elif isinstance(entry, Rewound):
                    for change in (change for change in entry.batches if change.batch == self.id):
                        if change.withdrawn:
                            return
                        left += len(change.requeued)
            if left:
                await wait.check()

    async def groups(self, timeout: float | None = None) -> AsyncIterator[Group]:
        """Yield the batch's groups. See `Batch.groups`."""
        async for outcome in self.outcomes(timeout):
            if outcome.outcome in ("delivered", "evaluated"):
                (payload,) = await self._history.payloads([outcome])
                yield decode_group(payload)

    async def cancel(self, reason: str = "cancelled") -> None:
        """Close the batch and cancel its unfinished tasks. See `Batch.cancel`."""
        await self._store.batches.cancel(self.id, reason)


class Batch:
    """Tasks that were submitted together. `Run.submit` and `Run.batch` return one.

    Its methods raise InputError if the run has no such batch. If the run has lost some of its tasks, all but `cancel`
    do so until the batch is submitted again.
    """

    def __init__(self, inner: AsyncBatch, bridge: Bridge) -> None:
        self._inner, self._bridge = inner, bridge
        self.id: str = inner.id
        """The batch's id, by which `Run.batch` finds it again."""

    def status(self) -> BatchStatus:
        """Return the batch's progress, without waiting."""
        return self._bridge.run(self._inner.status())

    def wait(self, timeout: float | None = None) -> BatchStatus:
        """Wait until the batch closes, and return its status.

        It closes when every task has an outcome, or sooner if it is cancelled or was submitted with a `Closing`.

        Args:
            timeout: The most seconds to wait, or None for no limit.

        Raises:
            WaitTimeoutError: The time ran out. The batch goes on.
            RollstreamError: The run has stopped, or is paused because its first tasks have all died.
        """
        return self._bridge.run(self._inner.wait(timeout))

    def outcomes(self, timeout: float | None = None) -> Iterator[Outcome]:
        """Yield each task's outcome, from the batch's first, until every task has one.

        That includes tasks that finish after the batch has closed. A dead task that is retried appears again.

        Args:
            timeout: The most seconds for the whole iteration, or None for no limit.

        Raises:
            WaitTimeoutError: The time ran out. The batch goes on.
        """
        return self._bridge.iterate(self._inner.outcomes(timeout))

    def groups(self, timeout: float | None = None) -> Iterator[Group]:
        """Yield the group of each task that is delivered or evaluated, as they finish. No reader's position moves.

        Args:
            timeout: The most seconds for the whole iteration, or None for no limit.

        Raises:
            WaitTimeoutError: The time ran out. The batch goes on.
        """
        return self._bridge.iterate(self._inner.groups(timeout))

    def cancel(self, reason: str = "cancelled") -> None:
        """Close the batch, and cancel its queued, running and lost tasks. Groups that the pipeline has go on.

        Args:
            reason: The `reason` of the cancelled tasks' outcomes, and the batch's `closed` if it was still open.
        """
        self._bridge.run(self._inner.cancel(reason))
