"""The task sets of one stage, and which of their rows make the next batch. It does no I/O but reading them."""

import inspect
import json
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import index as whole
from typing import Any

import msgspec

from rollstream.config import Config
from rollstream.config.tasks import TaskSetConfig
from rollstream.errors import InputError, describe
from rollstream.producers.curriculum.selectors import BUILT_IN
from rollstream.producers.sources.task_cache import TaskCache
from rollstream.producers.sources.text import ChangedError
from rollstream.util.loading import load

START_AFRESH = "Put it back to resume, or give the run a new `name`"


class SetState(msgspec.Struct):
    name: str
    selector: str
    epoch: int = 0
    current_index: int = 0
    """Rows picked in this epoch."""
    rows: int = 0
    """How many of the first rows the picks so far depend on; `digest` is of those."""
    digest: int = 0
    credit: float = 0
    """What the mix owes this set, in tasks."""
    learned: Any = None


def selector_class(taskset: TaskSetConfig, config: Config) -> Any:
    selector = load("selector", taskset.selector, BUILT_IN, config.base)
    try:
        inspect.signature(selector).bind("tasks", "seed", **taskset.selector_args)
    except TypeError as error:
        raise InputError(f"selector {taskset.selector!r} of {taskset.name}: {error}; see `selector_args`") from None
    return selector


class TaskSource:
    """One task set, and how far its selector has come."""

    def __init__(self, taskset: TaskSetConfig, cache: TaskCache, config: Config, state: SetState | None, endless: bool):
        self.taskset, self.cache = taskset, cache
        self.state = state or SetState(taskset.name, taskset.selector)
        self.epochs = taskset.epochs or (None if endless else 1)
        self._in_order = taskset.selector == "sequential"
        self._check_unchanged()
        seed = zlib.crc32(f"{config.seed}/{taskset.name}".encode())
        selector = selector_class(taskset, config)
        if not self._in_order:
            cache.reach(None)
        with self._blaming_selector():
            self._selector = selector(cache, seed, **taskset.selector_args)
            if self.state.learned is not None:
                self._selector.load_state_dict(self.state.learned)
        self.learns = hasattr(self._selector, "feedback")

    def _check_unchanged(self) -> None:
        state, path = self.state, self.taskset.path
        if state.selector != self.taskset.selector:
            raise InputError(f"{path} was begun with the selector {state.selector!r}. {START_AFRESH}")
        if self.cache.digest(state.rows) != state.digest:
            what = "an edit, a lower `limit`, or other `columns`, `system` or `template`"
            raise InputError(f"{path}: the first {state.rows:,} tasks differ from those used ({what}). {START_AFRESH}")
        if state.rows and not self._in_order and len(self.cache) != state.rows:
            sizes = f"{len(self.cache):,} tasks now and had {state.rows:,}"
            raise InputError(f"{path} has {sizes}; only with the `sequential` selector may a set grow. {START_AFRESH}")

    @contextmanager
    def _blaming_selector(self) -> Iterator[None]:
        try:
            yield
        except ChangedError:
            raise
        except Exception as error:
            raise InputError(f"selector {self.taskset.selector!r} of {self.taskset.name}: {describe(error)}") from error

    @property
    def in_last_epoch(self) -> bool:
        return self.epochs is not None and self.state.epoch + 1 >= self.epochs

    def room(self, count: int) -> int:
        """How many of `count` rows it can give within one epoch, which may be the next."""
        state = self.state
        if self.epochs is not None and state.epoch >= self.epochs:
            return 0
        # The epoch turns only when more is wanted, so rows that are added to a finished set join its last epoch.
        if self.cache.reach(state.current_index + 1) == state.current_index and not self.in_last_epoch:
            state.epoch, state.current_index = state.epoch + 1, 0
        return self.cache.reach(state.current_index + count) - state.current_index

    def pick(self, count: int) -> list[int]:
        state = self.state
        with self._blaming_selector():
            rows = [whole(row) for row in self._selector.pick(state.epoch, state.current_index, count)]
            size = state.current_index + count if self._in_order else len(self.cache)
            if len(rows) != count or len(set(rows)) != count or not 0 <= min(rows) <= max(rows) < size:
                raise InputError(f"pick must return {count} different numbers from 0 to {size - 1}, not {rows!r:.80}")
        state.current_index, state.rows = state.current_index + count, max(state.rows, size)
        return rows

    def feedback(self, row: int, rewards: Sequence[float]) -> None:
        with self._blaming_selector():
            self._selector.feedback(row, rewards)

    def saved(self) -> SetState:
        self.state.digest = self.cache.digest(self.state.rows) or 0
        if hasattr(self._selector, "state_dict"):
            with self._blaming_selector():
                self.state.learned = json.loads(json.dumps(self._selector.state_dict()))
        return self.state


class Mix:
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
        """Up to `count` rows, by task set. A batch ends where an epoch does, so it never holds a row twice.

        Each place goes to the set that is owed the most (smooth weighted round robin), so shares hold in every batch.
        """
        room = {source: source.room(count) for source in self._weights}
        shares: Counter[TaskSource] = Counter()
        for _ in range(count):
            live = [source for source in room if shares[source] < room[source] or not source.in_last_epoch]
            total = sum(self._weights[source] for source in live)
            owed = {source: source.state.credit + self._weights[source] / total for source in live}
            if not live or shares[chosen := max(owed, key=owed.__getitem__)] == room[chosen]:
                break
            shares[chosen] += 1
            for source in live:
                source.state.credit = owed[source] - (source is chosen)
        self.exhausted = not shares
        return {source.taskset.name: source.pick(shares[source]) for source in room if shares[source]}
