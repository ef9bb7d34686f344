"""Reads the few tasks that a run is waiting for, to explain a wait. The cost does not grow with the run."""

import msgspec

from rollstream.store.client import RedisClient
from rollstream.wire.leases import LiveTask

_live = msgspec.msgpack.Decoder(LiveTask)


class Blockers(msgspec.Struct, kw_only=True):
    """The tasks that hold up the run, its next step and one batch, and the state of backpressure."""

    oldest: list[LiveTask] = []
    """The admitted tasks that have been in flight longest."""
    step_tasks: list[LiveTask] = []
    """The first tasks that the next step lacks. A task that is still queued has no time of admission."""
    step_missing: int
    """How many tasks the next step lacks in all."""
    batch_tasks: list[LiveTask] = []
    """The first pending tasks of the batch that was asked about."""
    batch_pending: int
    """How many tasks of that batch are pending in all."""
    trainer: str | None = None
    """The name of the reader that paces the run."""
    max_bytes: float
    unread_since: float | None = None
    """When the oldest step that the trainer has not acknowledged was sealed."""


async def read_blockers(client: RedisClient, count: int, batch: str | None = None) -> Blockers:
    """Read the blockers, with up to `count` tasks in each list."""
    *lists, packed = await client.run("tasks/blockers", {"count": count, "batch": batch})
    oldest, step_tasks, batch_tasks = ([_live.decode(record) for record in records] for records in lists)
    blockers = msgspec.msgpack.decode(packed, type=Blockers)
    blockers.oldest = sorted((task for task in oldest if task.admitted), key=lambda task: task.admitted)[:count]
    blockers.step_tasks, blockers.batch_tasks = step_tasks[:count], batch_tasks[:count]
    return blockers
