"""Enqueues a file, so that doing it twice, or again after a crash, adds nothing."""

import asyncio
import hashlib
import logging
from collections.abc import AsyncIterator, Iterator
from itertools import chain, islice

from rollstream.errors import InputError, StoreFullError
from rollstream.producers.sources.reader import TaskReader
from rollstream.store import Store
from rollstream.wire import Kind, Task, decode_task

log = logging.getLogger(__name__)

_CHECKED_ROWS = 50_000
_CHECKED_BYTES = 64 << 20


def check_start(reader: TaskReader) -> Iterator[bytes]:
    """Read now all of a file of usual size, and of a larger one as much as takes a moment. Returns all its tasks."""
    payloads, start, size = (payload for _, payload in reader.encoded()), [], 0
    for payload in islice(payloads, _CHECKED_ROWS):
        start.append(payload)
        if (size := size + len(payload)) > _CHECKED_BYTES:
            break
    return chain(start, payloads)


def distinct(tasks: list[Task]) -> list[Task]:
    """Two files of one folder may use the same ids, but a batch may not."""
    seen: set[str] = set()
    for task in tasks:
        while task.id in seen:
            task.id = f"{task.id}#{task.row}"
        seen.add(task.id)
    return tasks


async def submit_when_room(store: Store, batch_id: str, tasks: list[Task], kind: Kind, *, wait: bool = True) -> bool:
    waited = False
    while True:
        try:
            new = await store.batches.submit(batch_id, tasks, kind)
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
    """Yields each batch's size, and whether it was new. `payloads` are from `check_start`.

    A batch is named for the file's first task and its own first row. One that is there already keeps its size, so a
    file that has grown adds just its new rows.
    """
    first = next(payloads)
    name = f"{reader.source.name}-{hashlib.blake2b(kind.encode() + first, digest_size=4).hexdigest()}"
    tasks, row = map(decode_task, chain([first], payloads)), 0
    for task in tasks:
        known = await store.batches.get(batch_id := f"{name}/{row}")
        batch = distinct([task, *islice(tasks, (known.size if known else reader.source.batch_size) - 1)])
        if known and len(batch) < known.size and reader.count == reader.source.limit:
            # A lower limit: the rest is in that batch. A file that ends early has been edited, and is refused below.
            yield len(batch), False
            return
        try:
            new = await submit_when_room(store, batch_id, batch, kind, wait=wait)
        except InputError:
            if not known:
                raise
            raise InputError(
                f"{reader.source.path}: tasks {row + 1:,} to {row + len(batch):,} differ from those submitted "
                "from it before. To submit the whole file as new work, add tasks.name=NEW"
            ) from None
        yield len(batch), new
        row += len(batch)
