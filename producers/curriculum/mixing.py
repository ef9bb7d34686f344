"""Mixes the task sets of one stage, and picks the rows of each batch. Its only I/O is reading those sets."""

import base64
import inspect
import json
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import index as as_int
from typing import Any

import msgspec
import numpy as np

from rollstream.config import Config
from rollstream.config.tasks import TaskSetConfig
from rollstream.errors import InputError, describe
from rollstream.producers.curriculum.selectors import BUILT_IN
from rollstream.producers.sources.task_cache import TaskCache
from rollstream.producers.sources.text import ChangedError
from rollstream.store.recovery.hint import put_back_error
from rollstream.util.loading import load
from rollstream.wire.journal import SetEpoch


class SetState(msgspec.Struct):
    """The checkpointed progress through one task set."""

    name: str
    selector: str
    epoch: int = 0
    current_index: int = 0
    """The number of rows picked so far in this epoch."""
    rows: int = 0
    """The number of leading rows that the picks so far depend on."""
    digest: int = 0
    """The checksum of those rows, by which a resumed run detects that they have changed."""
    credit: float = 0
    """The number of tasks by which this set is behind its share of the mix."""
    learned: Any = None
    """The selector's `state_dict()`, if it has one."""
    used: dict[str, str] = {}
    """For each epoch that a rewind left unfinished, the rows that were used before it, as a bitmap in base 64.

    Such an epoch consists of the other rows, and `current_index` counts among those.
    """


def _to_bitmap(rows: Collection[int]) -> str:
    bits = np.zeros(max(rows, default=0) + 1, np.bool_)
    bits[list(rows)] = True
    return base64.b64encode(np.packbits(bits).tobytes()).decode()


def _from_bitmap(bitmap: str) -> set[int]:
    return set(np.flatnonzero(np.unpackbits(np.frombuffer(base64.b64decode(bitmap), np.uint8))).tolist())


def selector_class(taskset: TaskSetConfig, config: Config) -> Any:
    """Load a task set's selector class, and check that it accepts the set's `selector_args`."""
    selector = load("selector", taskset.selector, BUILT_IN, config.base)
    try:
        inspect.signature(selector).bind("tasks", "seed", **taskset.selector_args)
    except TypeError as error:
        raise InputError(f"selector {taskset.selector!r} of {taskset.name}: {error}; see `selector_args`") from None
    return selector


class TaskSource:
    """One task set with its selector, and the progress through it."""

    def __init__(self, taskset: TaskSetConfig, cache: TaskCache, config: Config, state: SetState | None, endless: bool):
        """With `endless`, a set that has no `epochs` repeats for ever instead of ending after one epoch."""
        self.taskset, self.cache = taskset, cache
        self.state = state or SetState(taskset.name, taskset.selector)
        self.epochs = taskset.epochs or (None if endless else 1)
        self._sequential = taskset.selector == "sequential"
        if change := self._change():
            raise put_back_error(config, change)
        seed = zlib.crc32(f"{config.seed}/{taskset.name}".encode())
        selector = selector_class(taskset, config)
        if not self._sequential:
            cache.read_up_to(None)
        with self._selector_errors():
            self._selector = selector(cache, seed, **taskset.selector_args)
            if self.state.learned is not None:
                self._selector.load_state_dict(self.state.learned)
        self.learns = hasattr(self._selector, "feedback")
        self._unused: tuple[int, list[int]] = -1, []
        """An epoch of `state.used`, and its other rows in the selector's order."""

    def go_on_after(self, used: Mapping[int, Collection[int]]) -> None:
        """Move to the first of these epochs, in each of which the given rows have been used already."""
        state, size = self.state, len(self.cache)
        if self.learns:
            # Such a selector repeats rows on purpose, so an epoch is only a number of picks.
            state.epoch, state.rows = max(used), size
            state.current_index = min(len(used[state.epoch]), size)
        else:
            state.epoch, state.used = min(used), {str(epoch): _to_bitmap(rows) for epoch, rows in used.items()}
            state.rows = 1 + max(max(rows, default=-1) for rows in used.values()) if self._sequential else size

    def epoch(self) -> SetEpoch:
        """Return the journal's record of where the set stands."""
        return SetEpoch(self.taskset.name, self.state.epoch, self.state.rows, self.cache.digest(self.state.rows) or 0)

    def _change(self) -> str | None:
        """Describe how the selector, or a row that has been used, differs from what the checkpoint records."""
        state, path = self.state, self.taskset.path
        if state.selector != self.taskset.selector:
            return f"{path} was started with the selector {state.selector!r}"
        if self.cache.digest(state.rows) != state.digest:
            what = "an edit of a row or its image, a lower `limit`, or other `columns`, `system` or `template`"
            return f"{path}: the first {state.rows:,} tasks differ from those used ({what})"
        if state.rows and not self._sequential and len(self.cache) != state.rows:
            sizes = f"{len(self.cache):,} tasks now and had {state.rows:,}"
            return f"{path} has {sizes}; only with the `sequential` selector may a set grow"
        return None

    @contextmanager
    def _selector_errors(self) -> Iterator[None]:
        """Turn an exception from the selector into an InputError that names the selector and its task set."""
        try:
            yield
        except ChangedError:
            raise
        except Exception as error:
            raise InputError(f"selector {self.taskset.selector!r} of {self.taskset.name}: {describe(error)}") from error

    @property
    def in_last_epoch(self) -> bool:
        return self.epochs is not None and self.state.epoch + 1 >= self.epochs

    def available(self, count: int) -> int:
        """Return how many of `count` rows can be picked within one epoch, starting the next if this one is used up."""
        state = self.state
        if self.epochs is not None and state.epoch >= self.epochs:
            return 0
        # The next epoch starts only when more rows are wanted, so rows added to a finished set join its last epoch.
        while self._rows_in_epoch(state.current_index + 1) == state.current_index and not self.in_last_epoch:
            state.used.pop(str(state.epoch), None)
            state.epoch, state.current_index = state.epoch + 1, 0
        return self._rows_in_epoch(state.current_index + count) - state.current_index

    def _rows_in_epoch(self, most: int) -> int:
        return self.cache.read_up_to(most) if (unused := self._unused_rows()) is None else min(most, len(unused))

    def _unused_rows(self) -> list[int] | None:
        """Return the rows of an epoch that a rewind left unfinished, or None for any other epoch."""
        epoch = self.state.epoch
        if (bitmap := self.state.used.get(str(epoch))) is None:
            return None
        if self._unused[0] != epoch:
            used = _from_bitmap(bitmap)
            self._unused = epoch, [row for row in self._select(0, len(self.cache)) if row not in used]
        return self._unused[1]

    def _select(self, index: int, count: int) -> list[int]:
        """Return the selector's row numbers, after checking that they are distinct and in range."""
        with self._selector_errors():
            rows = [as_int(row) for row in self._selector.pick(self.state.epoch, index, count)]
            size = index + count if self._sequential else len(self.cache)
            if len(rows) != count or len(set(rows)) != count or not 0 <= min(rows) <= max(rows) < size:
                raise InputError(f"pick must return {count} different numbers from 0 to {size - 1}, not {rows!r:.80}")
        return rows

    def pick(self, count: int) -> list[int]:
        """Return the next `count` row numbers."""
        state, index, unused = self.state, self.state.current_index, self._unused_rows()
        rows = self._select(index, count) if unused is None else unused[index : index + count]
        state.current_index = index + count
        state.rows = max(state.rows, rows[-1] + 1 if self._sequential else len(self.cache))
        return rows

    def feedback(self, row: int, rewards: Sequence[float]) -> None:
        with self._selector_errors():
            self._selector.feedback(row, rewards)

    def checkpoint(self) -> SetState:
        """Return the state to save, with its digest and the selector's own state brought up to date."""
        self.state.digest = self.cache.digest(self.state.rows) or 0
        if hasattr(self._selector, "state_dict"):
            with self._selector_errors():
                self.state.learned = json.loads(json.dumps(self._selector.state_dict()))
        return self.state


class Mix:
    """The task sets of one stage, interleaved by weight within each batch."""

    def __init__(self, sources: Sequence[TaskSource]) -> None:
        self.sources = {source.taskset.name: source for source in sources}
        self.batch_size = sources[0].taskset.batch_size
        self.learns = any(source.learns for source in sources)
        self.exhausted = False
        self._weights = {
            source: source.taskset.weight or (len(source.cache) * (source.epochs or 1) if len(sources) > 1 else 1)
            for source in sources
        }

    def pick(self, count: int) -> dict[str, list[int]]:
        """Pick up to `count` rows, and return their numbers by task set.

        A batch ends where an epoch does, so it never contains a row twice. Each row comes from the set with the most
        credit (smooth weighted round robin), so every batch has the sets in their right proportions.
        """
        available = {source: source.available(count) for source in self._weights}
        shares: Counter[TaskSource] = Counter()
        for _ in range(count):
            active = [source for source in available if shares[source] < available[source] or not source.in_last_epoch]
            total = sum(self._weights[source] for source in active)
            credits = {source: source.state.credit + self._weights[source] / total for source in active}
            if not active or shares[chosen := max(credits, key=credits.__getitem__)] == available[chosen]:
                break
            shares[chosen] += 1
            for source in active:
                source.state.credit = credits[source] - (source is chosen)
        self.exhausted = not shares
        return {source.taskset.name: source.pick(shares[source]) for source in available if shares[source]}
