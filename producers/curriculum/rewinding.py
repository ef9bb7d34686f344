"""Works out where the curriculum stands after a rewind or a fork: its stage, and the rows that each epoch has used.

A fork may have other task files than its parent, so a used task's row number counts only while the rows before it are
unchanged. Otherwise the task is looked up by its id, if the rows have ids, and by its content.
"""

import asyncio
import hashlib
import json
import logging
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec

from rollstream.config.tasks import Columns, StageConfig, TaskSetConfig
from rollstream.errors import InputError
from rollstream.producers.curriculum.mixing import Mix, TaskSource
from rollstream.producers.sources.task_cache import TaskCache
from rollstream.store.log.history import History
from rollstream.store.recovery.rewind import BatchOutcomes, JournalLedger, tasks_of
from rollstream.util.formatting import counted
from rollstream.wire import Task
from rollstream.wire.batch_ids import training_batch_number
from rollstream.wire.journal import BatchStage, Outcome, SetEpoch
from rollstream.wire.sharing.arrays import for_digest

log = logging.getLogger(__name__)

MAPPING_KEYS = ("columns", "system", "template")
"""The settings of a task set that change what task a row becomes, but not which rows there are."""

_encode = msgspec.msgpack.Encoder(enc_hook=for_digest, order="deterministic").encode


@dataclass(frozen=True)
class _UsedTask:
    """One use of a task, by a step that the rewind keeps."""

    outcome: Outcome
    picked: SetEpoch
    """Where its task set stood when the task was picked."""
    rewinds: int
    """How many rewinds came before that."""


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
    edited: int
    """How many were recognised by their id or their prompt, and differ otherwise."""
    is_finished: bool
    """Whether it has nothing left to run."""


class UsedTasks:
    """The tasks that the feeder's batches had used at the journal's latest rewind, which `ledger` ends with."""

    def __init__(self, ledger: JournalLedger, history: History) -> None:
        self._history, lineage = history, ledger.lineage
        self._rewinds = [rewound.position for rewound in lineage.rewinds]
        self._mappings = {text for one in lineage.rewinds if one.parent for text in one.parent.task_sets}
        batches = [batch for name, batch in ledger.batches.items() if training_batch_number(name)]
        self.stage = next((_stage_of(batch) for batch in reversed(batches) if batch.outcomes), BatchStage())
        self._batches = [batch for batch in batches if _stage_of(batch).first_batch == self.stage.first_batch]
        began = next((batch.submitted.position for batch in self._batches if batch.outcomes), 0)
        is_first = self.stage.first_batch == 1
        self.steps_before_stage = 0 if is_first else sum(sealed.position < began for sealed in lineage.steps)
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
                    self._uses[picked.name].append(_UsedTask(outcome, picked, rewinds))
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

    def stage_in(self, stages: Sequence[StageConfig]) -> int:
        """Return which of these stages goes on: that of the same name, else of the same sets, else the nearest."""

        def likeness(index: int) -> tuple[bool, bool, int]:
            has_name = bool(self.stage.name) and stages[index].name == self.stage.name
            return has_name, any(s.name in self._uses for s in stages[index].tasks), -abs(index - self.stage.index)

        return max(range(len(stages)), key=likeness) if self._uses else 0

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
        rows, edited = await self._rows_of(uses, source, open_set)
        return await asyncio.to_thread(self._move, source, uses, rows, edited)

    def _move(self, source: TaskSource, uses: Sequence[_UsedTask], rows: Mapping[int, int], edited: int) -> SetProgress:
        """Take a set to its first unfinished epoch, given the `rows` of the used tasks that it has."""
        name, first = source.taskset.name, self._first_epoch(source.taskset.name, uses, rows)
        used: dict[int, list[int]] = defaultdict(list, {first or 0: []})
        unmatched = 0
        for use in sorted(uses, key=lambda use: use.outcome.position):
            is_open = use.picked.epoch >= (self._first_epochs[use.picked.name] if first is None else first)
            if (row := rows.get(use.outcome.position)) is None:
                unmatched += is_open and use.picked.name == name
                continue
            if is_open:
                used[0 if first is None else use.picked.epoch].append(row)
            if source.learns and use.outcome.summary.rewards:
                source.feedback(row, use.outcome.summary.rewards)
        if any(used.values()):
            source.go_on_after(used)
        if unmatched:
            log.info("task set %s has no row for %s that it had used", name, counted(unmatched, "task"))
        epoch = source.state.epoch
        count = len(used[epoch] if source.learns else set(used[epoch]))
        is_finished = source.epochs is not None and (epoch, count) >= (source.epochs - 1, len(source.cache))
        return SetProgress(name, epoch, len(source.cache), count, unmatched, edited, is_finished)

    def _first_epoch(self, name: str, uses: Sequence[_UsedTask], rows: Mapping[int, int]) -> int | None:
        """Return the epoch in which a set goes on from an earlier one, or None if it is new and starts at its first.

        It goes on from the set of its name if it has any of the tasks that were used last, and from another if most.
        """
        for earlier in dict.fromkeys(use.picked.name for use in uses):
            latest = self._uses[earlier][-1].rewinds
            found = [
                use.outcome.position in rows for use in uses if (use.picked.name, use.rewinds) == (earlier, latest)
            ]
            if sum(found) > (0 if earlier == name else len(found) // 2):
                return self._first_epochs[earlier]
        return None

    async def _rows_of(
        self, uses: Sequence[_UsedTask], source: TaskSource, open_set: Callable[[TaskSetConfig], TaskCache]
    ) -> tuple[dict[int, int], int]:
        """Return the row that each of these tasks has now, by its outcome's position, and how many were edited."""

        def unchanged_rows(caches: Sequence[TaskCache]) -> dict[int, int]:
            has_rows = cache(lambda count, digest: any(one.digest(count) == digest for one in caches))
            same = (use for use in uses if has_rows(use.picked.rows, use.picked.digest))
            return {use.outcome.position: use.outcome.summary.row or 0 for use in same}

        caches = [source.cache]
        if len(rows := await asyncio.to_thread(unchanged_rows, caches)) < len(uses):
            caches += await asyncio.to_thread(list, self._as_ancestors_read(source, open_set))
            rows = await asyncio.to_thread(unchanged_rows, caches)
        if not (moved := [use for use in uses if use.outcome.position not in rows]):
            return rows, 0

        index = await asyncio.to_thread(_index, caches)
        contents: dict[int, bytes] = {}
        prompts: dict[int, bytes] = {}
        async for outcome, task in tasks_of(self._history, [use.outcome for use in moved if use.outcome.size]):
            contents[outcome.position], prompts[outcome.position] = _content(task), _prompt(task)
        tasks_by_prompt = Counter(dict(zip(contents.values(), prompts.values(), strict=True)).values())

        def by_content(use: _UsedTask) -> Sequence[int]:
            return index.get(contents.get(use.outcome.position, b""), ())

        def by_id_or_prompt(use: _UsedTask) -> Sequence[int]:
            if use.picked.name == source.taskset.name and source.cache.has_ids:
                return index.get(_hash("id", use.outcome.task_id.removeprefix(f"{use.picked.name}/")), ())
            # An environment's tasks often share their prompt, which then identifies none of them.
            alike = index.get(prompt := prompts.get(use.outcome.position, b""), ())
            return alike if len(set(alike)) == tasks_by_prompt[prompt] == 1 else ()

        def by_both(use: _UsedTask) -> Sequence[int]:
            named = set(by_id_or_prompt(use))
            return [row for row in by_content(use) if row in named] if named else ()

        def match() -> int:
            taken = {(use.picked.epoch, rows[use.outcome.position]) for use in uses if use.outcome.position in rows}
            edited = 0
            # Each task takes its surest match before any takes a looser one. Equal rows stand for one use each.
            for candidates in (by_both, by_content, by_id_or_prompt):
                for use in (use for use in moved if use.outcome.position not in rows):
                    free = (row for row in candidates(use) if source.learns or (use.picked.epoch, row) not in taken)
                    if (row := next(free, None)) is not None:
                        rows[use.outcome.position] = row
                        taken.add((use.picked.epoch, row))
                        edited += candidates is by_id_or_prompt and use.outcome.position in contents
            return edited

        return rows, await asyncio.to_thread(match)

    def _as_ancestors_read(
        self, source: TaskSource, open_set: Callable[[TaskSetConfig], TaskCache]
    ) -> Iterator[TaskCache]:
        """Yield the set's rows as each earlier run's settings map them, since those made the tasks that it used."""
        for text in sorted(self._mappings):
            settings = json.loads(text)
            taskset = source.taskset.model_copy(update=settings | {"columns": Columns(**settings["columns"])})
            try:
                if taskset != source.taskset and len(theirs := open_set(taskset)) == len(source.cache):
                    yield theirs
            except InputError:  # Those settings were for other files.
                continue


def _stage_of(batch: BatchOutcomes) -> BatchStage:
    return batch.submitted.stage or BatchStage()


def _index(caches: Sequence[TaskCache]) -> dict[bytes, list[int]]:
    """Return the rows that have each id, content and prompt."""
    index: dict[bytes, list[int]] = defaultdict(list)
    for tasks in caches:
        for row, task in enumerate(tasks):
            for key in (_hash("id", task.id), _content(task), _prompt(task)):
                index[key].append(row)
    return index


def _hash(*values: Any) -> bytes:
    return hashlib.blake2b(_encode(values), digest_size=12).digest()


def _content(task: Task) -> bytes:
    return _hash("content", task.messages, task.reference, task.data, task.tools)


def _prompt(task: Task) -> bytes:
    return _hash("prompt", task.messages)
