"""Works out where the curriculum stands after a rewind or a fork: its stage, and the rows that each epoch has used.

A fork may have other task files than its parent, so a used task's row number counts only while the rows before it are
unchanged. Otherwise the task is looked up by its id, if the rows have ids, and by its content.
"""

import asyncio
import hashlib
import json
import logging
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from rollstream.config.tasks import Columns, TaskSetConfig
from rollstream.errors import InputError
from rollstream.producers.curriculum.mixing import Mix, TaskSource
from rollstream.producers.sources.task_cache import TaskCache
from rollstream.store.log.history import History
from rollstream.store.recovery.rewind import BatchOutcomes, JournalLedger, tasks_of
from rollstream.util.formatting import counted
from rollstream.wire import Task
from rollstream.wire.batch_ids import training_batch_number
from rollstream.wire.journal import Outcome, SetEpoch

log = logging.getLogger(__name__)

MAPPING_KEYS = ("columns", "system", "template")
"""The settings of a task set that change what task a row becomes, but not which rows there are."""

_encode = msgspec.msgpack.Encoder(enc_hook=repr, order="deterministic").encode


@dataclass(frozen=True)
class _UsedTask:
    """One use of a task, by a step that the rewind keeps."""

    outcome: Outcome
    picked: SetEpoch
    """Where its task set stood when the task was picked."""


@dataclass(frozen=True)
class SetProgress:
    """Where one task set goes on."""

    name: str
    epoch: int
    rows: int
    used: int
    """How many of its rows that epoch has used."""
    unmatched: int
    """How many used tasks of a set of this name match none of its rows now."""


class UsedTasks:
    """The tasks that the feeder's batches had used at the journal's latest rewind, which `ledger` ends with."""

    def __init__(self, ledger: JournalLedger, history: History) -> None:
        self._history, lineage = history, ledger.lineage
        self._rewinds = [rewound.position for rewound in lineage.rewinds]
        self._mappings = {text for one in lineage.rewinds if one.parent for text in one.parent.task_sets}
        batches = [batch for name, batch in ledger.batches.items() if training_batch_number(name)]
        self.stage = max((batch.submitted.stage for batch in batches if batch.outcomes), default=0)
        self._batches = [batch for batch in batches if batch.submitted.stage == self.stage]
        began = next((batch.submitted.position for batch in self._batches if batch.outcomes), 0)
        self.steps_before_stage = sum(sealed.position < began for sealed in lineage.steps) if self.stage else 0
        self._uses: dict[str, list[_UsedTask]] = defaultdict(list)
        self._first_epochs: dict[str, int] = {}
        """For each task set, the first epoch that the rewind has left unfinished."""
        self._read_batches()

    def _read_batches(self) -> None:
        unfinished: dict[str, list[tuple[int, int]]] = defaultdict(list)
        last_used: dict[str, tuple[int, int]] = {}
        for batch, sets in self._with_epochs():
            rewinds = bisect_left(self._rewinds, batch.submitted.position)
            for outcome in batch.outcomes.values():
                if (picked := sets.get(outcome.summary.taskset or "")) and outcome.summary.row is not None:
                    self._uses[picked.name].append(_UsedTask(outcome, picked))
                    last_used[picked.name] = rewinds, picked.epoch
            if batch.size + batch.dead < batch.submitted.size:
                for picked in sets.values():
                    unfinished[picked.name].append((rewinds, picked.epoch))
        for name, (rewinds, epoch) in last_used.items():
            # What an earlier rewind left unfinished was picked again before any task that has been used since.
            self._first_epochs[name] = min([epoch, *(first for since, first in unfinished[name] if since >= rewinds)])

    def _with_epochs(self) -> Iterator[tuple[BatchOutcomes, dict[str, SetEpoch]]]:
        """Yield each batch with its sets' epochs. Where an old record lacks them, a repeated row starts the next."""
        epochs: dict[str, int] = defaultdict(int)
        seen: dict[str, set[int | None]] = defaultdict(set)
        for batch in self._batches:
            sets = {picked.name: picked for picked in batch.submitted.epochs}
            rows: dict[str, set[int | None]] = defaultdict(set)
            for outcome in () if sets else batch.outcomes.values():
                rows[outcome.summary.taskset or ""].add(outcome.summary.row)
            for name, new in rows.items():
                if not new.isdisjoint(seen[name]):
                    epochs[name], seen[name] = epochs[name] + 1, set()
                seen[name] |= new
                sets[name] = SetEpoch(name, epochs[name], rows=0, digest=-1)
            yield batch, sets

    async def apply(self, mix: Mix, open_set: Callable[[TaskSetConfig], TaskCache]) -> list[SetProgress]:
        """Take a new mix to where the curriculum stands. `open_set` reads a task set with other settings."""
        renamed = [name for name in self._uses if name not in mix.sources]
        return [await self._apply(source, renamed, open_set) for source in mix.sources.values()]

    async def _apply(
        self, source: TaskSource, renamed: Sequence[str], open_set: Callable[[TaskSetConfig], TaskCache]
    ) -> SetProgress:
        name = source.taskset.name
        uses = [
            use
            for earlier in (name, *renamed)
            for use in self._uses.get(earlier, ())
            if source.learns or use.picked.epoch >= self._first_epochs[earlier]
        ]
        rows = await self._rows_of(uses, source, open_set)
        found = sorted((use for use in uses if use.outcome.position in rows), key=lambda use: use.outcome.position)

        def move() -> SetProgress:
            names = {use.picked.name for use in found}
            first = self._first_epochs.get(name, max((self._first_epochs[one] for one in names), default=0))
            used: dict[int, list[int]] = defaultdict(list, {first: []})
            for use in found:
                if use.picked.epoch >= first:
                    used[use.picked.epoch].append(rows[use.outcome.position])
                if source.learns and use.outcome.summary.rewards:
                    source.feedback(rows[use.outcome.position], use.outcome.summary.rewards)
            if found or first:
                source.go_on_after(used)
            unmatched = sum(
                use.picked.name == name and use.picked.epoch >= first and use.outcome.position not in rows
                for use in uses
            )
            if unmatched:
                log.info("task set %s has no row for %s that it had used", name, counted(unmatched, "task"))
            epoch = source.state.epoch
            return SetProgress(name, epoch, len(source.cache), len(used[epoch]), unmatched)

        return await asyncio.to_thread(move)

    async def _rows_of(
        self, uses: Sequence[_UsedTask], source: TaskSource, open_set: Callable[[TaskSetConfig], TaskCache]
    ) -> dict[int, int]:
        """Return the row that each of these tasks has now, if it has one, by its outcome's position."""

        def is_unchanged(picked: SetEpoch, caches: Sequence[TaskCache]) -> bool:
            return any(cache.digest(picked.rows) == picked.digest for cache in caches)

        def unchanged_rows(caches: Sequence[TaskCache]) -> dict[int, int]:
            return {u.outcome.position: u.outcome.summary.row or 0 for u in uses if is_unchanged(u.picked, caches)}

        caches = [source.cache]
        if len(rows := await asyncio.to_thread(unchanged_rows, caches)) < len(uses):
            caches += await asyncio.to_thread(list, self._as_ancestors_read(source, open_set))
            rows = await asyncio.to_thread(unchanged_rows, caches)
        if not (moved := {use.outcome.position: use for use in uses if use.outcome.position not in rows}):
            return rows

        index = await asyncio.to_thread(_index, caches)
        keys: dict[int, list[bytes]] = {position: [] for position in moved}
        for position, use in moved.items():
            if use.picked.name == source.taskset.name and source.cache.has_ids:
                keys[position].append(_hash("id", use.outcome.task_id.removeprefix(f"{use.picked.name}/")))
        async for outcome, task in tasks_of(self._history, [use.outcome for use in moved.values() if use.outcome.size]):
            keys[outcome.position] = [_content(task), *keys[outcome.position], _prompt(task)]
        taken = {(use.picked.epoch, rows[use.outcome.position]) for use in uses if use.outcome.position in rows}
        # Each task takes its surest match before any takes a looser one. Rows that are alike stand for one use each.
        for choice in range(3):
            for position, use in moved.items():
                alike = index.get(keys[position][choice], ()) if choice < len(keys[position]) else ()
                free = (row for row in alike if source.learns or (use.picked.epoch, row) not in taken)
                if position not in rows and (row := next(free, None)) is not None:
                    rows[position] = row
                    taken.add((use.picked.epoch, row))
        return rows

    def _as_ancestors_read(
        self, source: TaskSource, open_set: Callable[[TaskSetConfig], TaskCache]
    ) -> Iterator[TaskCache]:
        """Yield the set's rows as each earlier run's settings map them, since those made the tasks that it used."""
        for text in sorted(self._mappings):
            settings = json.loads(text)
            taskset = source.taskset.model_copy(update=settings | {"columns": Columns(**settings["columns"])})
            try:
                if taskset != source.taskset and len(cache := open_set(taskset)) == len(source.cache):
                    yield cache
            except InputError:  # Those settings were for other files.
                continue


def _index(caches: Sequence[TaskCache]) -> dict[bytes, list[int]]:
    """Return the rows that have each id, content and prompt."""
    index: dict[bytes, list[int]] = defaultdict(list)
    for cache in caches:
        for row, task in enumerate(cache):
            for key in (_hash("id", task.id), _content(task), _prompt(task)):
                index[key].append(row)
    return index


def _hash(*values: Any) -> bytes:
    return hashlib.blake2b(_encode(values), digest_size=12).digest()


def _content(task: Task) -> bytes:
    return _hash("content", task.messages, task.reference, task.data, task.tools)


def _prompt(task: Task) -> bytes:
    return _hash("prompt", task.messages)
