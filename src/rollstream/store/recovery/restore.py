"""Rebuilds a run's Redis from its folder, once Redis has lost the run or rolled back to before the archive's end.

A restore is three scripts. `restore_begin` locks the other scripts out, `restore_replay` counts the archived journal
again, one file at a time, and `restore_end` puts back what was unfinished and lifts the lock. The invariants:

- The archive wins. Whatever else Redis holds of the run is dropped, since it may belong to a history that has forked.
- The folder is read through before Redis is touched, so a missing or damaged file changes nothing.
- Any number of processes may restore at once, and any may die halfway. Each script checks how far the restore has come,
  and does nothing if its part is done.
- A task with no archived outcome is counted as lost, not pending, until its batch is submitted again. So is one whose
  group a repair found lost.
"""

import asyncio
import logging
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import msgspec

from rollstream.config import Config
from rollstream.errors import DamagedError
from rollstream.store.keys import Key
from rollstream.store.log.archive import Archive, Segment
from rollstream.store.recovery.checkpoints import FILES, Checkpoint, Name, as_fields
from rollstream.store.recovery.losses import check_feeder
from rollstream.store.store import Store, pacing_of
from rollstream.util import formats
from rollstream.wire import decode_task
from rollstream.wire.journal import Closed, Lost, Outcome, Published, Record, Retried, Rewound, Sealed, Submitted

log = logging.getLogger(__name__)


async def matches_journal(store: Store, segment: Segment) -> bool:
    """Return whether the journal in Redis has reached the end of this archive file, by the same history."""
    last = segment.records[-1]
    found = await store.log.records(last.position - 1, 1)
    if found and found[0].position > last.position:  # The record was trimmed, so it had been archived.
        return True
    return bool(found) and found[0].time == last.time


async def restore_if_needed(store: Store, config: Config, archive: Archive, *, despite_damage: bool = False) -> bool:
    """Restore Redis if it has lost the run or rolled back, and return whether it had. The check is cheap.

    With `despite_damage`, a damaged checkpoint counts as none, and the archive ends where its records are unreadable.
    """
    folder = _Folder(store, config, archive, despite_damage)
    while True:
        life, found, run_id, position, restoring = await store.client.call(
            "HMGET", store.client.key(Key.META), "life", "format", "id", "position", "restoring"
        )
        run_id = run_id.decode() if run_id else store.id
        # A run with no history may have been made anew by a service that cannot see the folder.
        own_id = run_id if found and position else folder.checkpoint("config").get("run_id", run_id)
        if found and own_id == run_id and not await folder.is_ahead_of_redis():
            return False
        await _restore(store, config, folder, own_id or secrets.token_hex(6), None if restoring else life or b"")
        if await store.client.counter("format"):
            # A feeder that cannot see the folder has no file there at first, and saves its checkpoint again.
            if not despite_damage and folder.checkpoint("explorer"):
                await check_feeder(store, config)
            return True


class _Folder:
    """The run's folder, as a restore reads it."""

    def __init__(self, store: Store, config: Config, archive: Archive, despite_damage: bool) -> None:
        self._store, self._path, self._archive, self._despite_damage = store, config.dir, archive, despite_damage
        self._tolerated = [DamagedError] if despite_damage else []

    def checkpoint(self, name: Name) -> dict[str, Any]:
        with suppress(*self._tolerated):
            return Checkpoint(self._store.client, self._path, name).read_mirror() or {}
        return {}

    def segments(self) -> Iterator[Segment]:
        with suppress(*self._tolerated):
            for segment in self._archive.segments():
                if not self._despite_damage:
                    segment.check_size()
                yield segment

    async def is_ahead_of_redis(self) -> bool:
        """Return whether the archive has records that the journal in Redis lacks."""
        mark = await self._store.log.archived()
        with suppress(*self._tolerated):
            # A file is found before the journal is read, so another archiver's progress never passes for a rollback.
            while segment := self._archive.at(mark):
                if not await matches_journal(self._store, segment):
                    return True
                mark = segment.end
        return False


async def _restore(store: Store, config: Config, folder: _Folder, run_id: str, life: bytes | None) -> None:
    """Run the three restore scripts.

    `life` is the token of the previous restore, as the caller read it from Redis. None joins a restore that is under
    way.
    """
    client, unfinished = store.client, _UnfinishedWork()
    # The folder is read through first, so that Redis is untouched where a file is missing or damaged.
    mirrors = {name: state for name in FILES if (state := folder.checkpoint(name))}
    segments = await asyncio.to_thread(unfinished.read, folder.segments())

    if life is not None:
        begin = {"life": life.decode(), "new_life": secrets.token_hex(8), "id": run_id, "pacing": pacing_of(config)}
        await client.run("recovery/restore_begin", begin)
    leftovers = [key for key in await client.keys() if key != client.key(Key.META)]
    replay = "recovery/restore_replay"
    await client.run(replay, {"after": 0, "records": [], "leftovers": len(leftovers)}, more_keys=leftovers)
    for _, segment in zip(range(segments), folder.segments(), strict=False):
        records = [_for_lua(record) for record in segment.records]
        await client.run(replay, {"after": segment.start.position, "records": records, "leftovers": 0})

    args, payloads = unfinished.script_arguments()
    args |= {
        "format": formats.REDIS_KEYS.version,
        "checkpoints": {name: as_fields(state) for name, state in mirrors.items()},
        "trained": mirrors.get("trainer", {}).get("latest_iteration", 0),
        "ended_at": mirrors.get("explorer", {}).get("ended_at"),
    }
    await client.run("recovery/restore_end", args, payloads)
    if "is_new_fork" in mirrors.get("config", {}):  # A fork has no Redis until its first start.
        return
    log.warning(
        "Redis had lost run %r or gone back in time, and is restored from %s up to step %d. Unfinished tasks of the "
        "config's files are fed again; batches that came through the API must be submitted again under the same ids",
        config.name,
        config.dir,
        await client.counter("sealed"),
    )


def _for_lua(record: Record) -> dict[str, Any]:
    """Convert a record for a script. It drops a dead task's payload, and empty maps, which Lua would make arrays."""
    return {key: value for key, value in msgspec.to_builtins(record).items() if key != "payload" and value != {}}


class _UnfinishedWork:
    """The open batches, unsealed groups, and dead or retried tasks at the end of the archived journal."""

    def __init__(self) -> None:
        self._last: Record | None = None
        self._sizes: dict[str, int] = {}
        self._finished: dict[str, set[str]] = {}
        """For each batch that is unfinished or not closed, the tasks that have had an outcome."""
        self._closed: set[str] = set()
        self._unsealed: dict[int, Outcome] = {}
        self._dead: dict[int, Outcome] = {}
        self._retried: dict[tuple[str, str], Outcome] = {}
        self._missing: dict[str, set[str]] = {}
        """For each batch, the tasks whose groups were lost, and which have had no outcome since."""
        self._reopened: set[str] = set()
        """The batches that a rewind has opened again, and that have not closed since."""
        self._published_step = 0

    def read(self, segments: Iterable[Segment]) -> int:
        """Apply every record of these files, and return the number of files."""
        count = 0
        for segment in segments:
            count += 1
            for record in segment.records:
                self._apply(record)
        return count

    def _apply(self, record: Record) -> None:
        self._last = record
        if isinstance(record, Submitted):
            self._sizes[record.batch], self._finished[record.batch] = record.size, set()
        elif isinstance(record, Outcome):
            self._retried.pop((record.batch, record.task_id), None)
            self._missing.get(record.batch, set()).discard(record.task_id)
            self._finished.get(record.batch, set()).add(record.task_id)
            if record.offset:
                self._unsealed[record.offset] = record
            if record.outcome == "dead":
                self._dead[record.seq] = record
        elif isinstance(record, Retried):
            self._retried[record.batch, record.task_id] = self._dead.pop(record.seq)
        elif isinstance(record, Lost):
            self._unsealed.pop(record.offset, None)
            if record.again:
                self._missing.setdefault(record.batch, set()).add(record.task_id)
        elif isinstance(record, Closed):
            self._reopened.discard(record.batch)
            if record.batch in self._finished:
                self._closed.add(record.batch)
        elif isinstance(record, Published):
            self._published_step = max(self._published_step, record.step)
        elif isinstance(record, Rewound):
            self._rewind(record)
        elif isinstance(record, Sealed):
            for offset in record.offsets:
                del self._unsealed[offset]
        if isinstance(record, Outcome | Closed):
            batch = record.batch
            if batch in self._closed and len(self._finished[batch]) == self._sizes[batch]:
                self._closed.remove(batch)
                del self._finished[batch], self._sizes[batch]

    def _rewind(self, rewound: Rewound) -> None:
        self._unsealed, self._published_step = {}, rewound.step
        for change in rewound.batches:
            batch = change.batch
            self._closed.discard(batch)
            for seq in change.dead:
                del self._dead[seq]
            if change.withdrawn:
                self._reopened.discard(batch)
                for by_batch in (self._sizes, self._finished, self._missing):
                    by_batch.pop(batch, None)
            else:
                self._reopened.add(batch)
                self._missing.setdefault(batch, set()).update(change.requeued)
        withdrawn = {change.batch for change in rewound.batches if change.withdrawn}
        self._retried = {task: dead for task, dead in self._retried.items() if dead.batch not in withdrawn}

    def script_arguments(self) -> tuple[dict[str, Any], list[bytes]]:
        """Return the arguments and payloads of `restore_end`."""

        def heads(outcomes: Iterable[Outcome]) -> list[dict[str, Any]]:
            pairs = ((outcome, decode_task(outcome.payload)) for outcome in outcomes)
            return [{"outcome": _for_lua(end), "n": task.n, "workflow": task.workflow or ""} for end, task in pairs]

        args = {
            "position": self._last.position if self._last else 0,
            "unsealed": [{"offset": o.offset, "size": o.size, "batch": o.batch} for o in self._unsealed.values()],
            "dead": heads(self._dead.values()),
            "retried": heads(self._retried.values()),
            "open": {batch: sorted(tasks) for batch, tasks in self._finished.items()},
            "missing": {batch: sorted(tasks) for batch, tasks in self._missing.items() if tasks},
            "reopened": sorted(self._reopened),
            "published_step": self._published_step,
        }
        last = msgspec.msgpack.encode(self._last and _for_lua(self._last))
        return args, [last, *(outcome.payload for outcome in (*self._dead.values(), *self._retried.values()))]
