"""The front of the work: the few tasks that everything else is waiting for. Its cost does not grow with the run."""

import msgspec

from rollstream.store.client import RedisClient
from rollstream.wire.leases import LiveTask

_live = msgspec.msgpack.Decoder(LiveTask)


class Blockers(msgspec.Struct, kw_only=True):
    oldest: list[LiveTask] = []
    """The admitted tasks that have been waited for longest."""
    step_tasks: list[LiveTask] = []
    step_missing: int
    """With `step_tasks`, what the next step lacks. A task that is still queued has no time of admission."""
    batch_tasks: list[LiveTask] = []
    batch_pending: int
    """Likewise for the batch that was asked about."""
    trainer: str | None = None
    """The reader that paces the run."""
    max_bytes: float
    unread_since: float | None = None
    """When the oldest step that the trainer has not acknowledged was sealed."""


async def read_blockers(client: RedisClient, count: int, batch: str | None = None) -> Blockers:
    *lists, packed = await client.run("tasks/blockers", {"count": count, "batch": batch})
    oldest, step_tasks, batch_tasks = ([_live.decode(record) for record in records] for records in lists)
    blockers = msgspec.msgpack.decode(packed, type=Blockers)
    blockers.oldest = sorted(oldest, key=lambda task: task.admitted)[:count]
    blockers.step_tasks, blockers.batch_tasks = step_tasks[:count], batch_tasks[:count]
    return blockers
