"""Submits a task file idempotently: submitting it twice, or again after a crash, adds nothing."""

import asyncio
import hashlib
import logging
import math
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from itertools import chain, islice

from rollstream.config.tasks import GYM
from rollstream.errors import InputError, StoreFullError
from rollstream.producers.checkpoint import PlannedBatch
from rollstream.producers.sources.reader import TaskReader
from rollstream.store import Store
from rollstream.store.tasks.batches import Origin
from rollstream.wire import Kind, Task, decode_task
from rollstream.wire.limits import MAX_BATCH_BYTES

log = logging.getLogger(__name__)

_CHECKED_ROWS = 50_000
_CHECKED_BYTES = 64 << 20
_GENERATING_SECONDS = 10.0
"""The time for which a generated source is checked, from its first task. One task can take a second."""


def check_start(reader: TaskReader) -> Iterator[bytes]:
    """Validate the start of a source now, and return an iterator over all of its encoded tasks.

    A file of usual size is validated whole. Of a larger one, only as much is read as takes a moment.
    """
    payloads, start, size = (payload for _, payload in reader.encoded()), list[bytes](), 0
    deadline = math.inf
    for payload in islice(payloads, _CHECKED_ROWS):
        if not start and reader.source.path.startswith(GYM):
            deadline = time.monotonic() + _GENERATING_SECONDS
        start.append(payload)
        size += len(payload)
        # A run cannot resume with another `batch_size`, so one that is too large must be found before it starts.
        if size > MAX_BATCH_BYTES and len(start) <= reader.source.batch_size:
            raise InputError(
                f"{reader.source.path}: its first {len(start):,} tasks take more than a batch's limit of "
                f"{MAX_BATCH_BYTES:,} bytes: lower `batch_size`, which is {reader.source.batch_size:,}"
            )
        if (size > _CHECKED_BYTES or time.monotonic() > deadline) and len(start) >= reader.source.batch_size:
            break
    return chain(start, payloads)


def with_unique_ids(tasks: list[Task]) -> list[Task]:
    """Add a suffix to each repeated task id, in place: two files of one folder may share ids, but a batch may not."""
    seen: set[str] = set()
    for task in tasks:
        while task.id in seen:
            task.id = f"{task.id}#{task.row}"
        seen.add(task.id)
    return tasks


def planned_tasks(batch: PlannedBatch, sets: Mapping[str, Sequence[Task]]) -> list[Task]:
    """Return the tasks of one of the feeder's batches. `sets` are the task sets of its stage, or the eval sets."""
    tasks = [sets[name][row] for name, row in batch.rows()]
    if batch.kind == "train" and len(sets) > 1:
        for task in tasks:
            task.id = f"{task.taskset}/{task.id}"
    return with_unique_ids(tasks)


async def submit_batch(
    store: Store, batch_id: str, tasks: list[Task], kind: Kind, *, wait: bool = True, origin: Origin | None = None
) -> bool:
    """Submit a batch, and return whether it was new. With `wait`, keep trying while Redis or the disk is full.

    The feeder's batches come with their `origin`.
    """
    waited = False
    while True:
        try:
            new = await store.batches.submit(batch_id, tasks, kind, origin=origin)
        except StoreFullError as error:
            if not wait:
                raise
            if not waited:
                log.warning("waiting: %s", error)
                await store.notes.feeder.set(str(error))
            waited = True
            await asyncio.sleep(0.2)
        else:
            if waited:
                await store.notes.feeder.set(None)
            return new


async def submit_file(
    store: Store, reader: TaskReader, payloads: Iterator[bytes], kind: Kind = "train", *, wait: bool = True
) -> AsyncIterator[tuple[int, bool]]:
    """Submit the `payloads` from `check_start` in batches, and yield each batch's size and whether it was new.

    A batch's id derives from the file's first task and the batch's first row. A batch that exists already keeps its
    size, so a file that has grown adds only its new rows.
    """
    first = next(payloads)
    name = f"{reader.source.name}-{hashlib.blake2b(kind.encode() + first, digest_size=4).hexdigest()}"
    tasks, row = map(decode_task, chain([first], payloads)), 0
    for task in tasks:
        known = await store.batches.get(batch_id := f"{name}/{row}")
        batch = with_unique_ids([task, *islice(tasks, (known.size if known else reader.source.batch_size) - 1)])
        if known and len(batch) < known.size and reader.count == reader.source.limit:
            # The limit was lowered, and the remaining rows are in that batch already. A file that ends early for any
            # other reason has been edited, and is refused below.
            yield len(batch), False
            return
        try:
            new = await submit_batch(store, batch_id, batch, kind, wait=wait)
        except InputError:
            if not known:
                raise
            raise InputError(
                f"{reader.source.path}: tasks {row + 1:,} to {row + len(batch):,} differ from those submitted "
                "from it before. To submit the whole file as new work, add tasks.name=NEW"
            ) from None
        yield len(batch), new
        row += len(batch)
