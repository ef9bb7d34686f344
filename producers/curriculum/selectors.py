"""Selectors choose which rows of a task set come next.

A selector is built as `Selector(tasks, seed, **selector_args)`. `pick(epoch, index, count)` returns `count` distinct
row numbers, given that `index` rows have been picked in this epoch already. A selector that learns also has
`feedback(row, rewards)`, `state_dict()` and `load_state_dict(state)`. The picks of any other depend only on their
arguments.
"""

import base64
import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollstream.errors import InputError
from rollstream.producers.sources.columns import column_of
from rollstream.wire import Task

BUILT_IN = {
    name: f"{__name__}:{name.title().replace('_', '')}"
    for name in ("sequential", "shuffle", "random", "easy_to_hard", "difficulty")
}


class Sequential:
    """A selector that takes rows in the file's order. It is the only one that need not read the whole set first."""

    def __init__(self, tasks: Sequence[Task], seed: int) -> None:
        self._tasks, self._seed = tasks, seed

    def pick(self, epoch: int, index: int, count: int) -> Sequence[int]:
        return range(index, index + count)


class Shuffle(Sequential):
    """A selector that takes each row once per epoch, in a new order each epoch."""

    _epoch = -1

    def pick(self, epoch: int, index: int, count: int) -> Sequence[int]:
        if epoch != self._epoch:
            self._epoch, self._order = epoch, _rng(self._seed, epoch).permutation(len(self._tasks))
        return [int(row) for row in self._order[index : index + count]]


class Random(Sequential):
    """A selector that draws each batch at random, independently of earlier batches."""

    def pick(self, epoch: int, index: int, count: int) -> Sequence[int]:
        return random.Random(f"{self._seed}/{epoch}/{index}").sample(range(len(self._tasks)), count)


class EasyToHard:
    """A selector that takes rows sorted by `columns`, from low to high.

    `descending` sorts from high to low, which suits a pass rate. Ties keep the file's order.
    """

    def __init__(self, tasks: Sequence[Task], seed: int, columns: str | list[str], descending: bool = False) -> None:
        keys = _features(tasks, columns)
        self._order = np.lexsort((-keys if descending else keys).T[::-1])

    def pick(self, epoch: int, index: int, count: int) -> Sequence[int]:
        return [int(row) for row in self._order[index : index + count]]


class Difficulty:
    """A selector that prefers rows whose pass rate is near `target`, where a group's rewards differ and teach most.

    Each row's pass rate has a Beta posterior. A pick draws a rate from each and takes the rows nearest the target
    (Thompson sampling), so rows with few results get tried. Since the model changes, each new result first decays the
    row's earlier counts by the factor `memory`.

    `columns` may name other models' pass rates. A single column is the prior. With two, from a weaker and a stronger
    model, the prior lies between them, at the point that best fits this model's results so far.
    """

    _PRIOR_SAMPLES = 4
    _CANDIDATES = 4096

    def __init__(
        self,
        tasks: Sequence[Task],
        seed: int,
        target: float = 0.5,
        pass_reward: float = 1.0,
        memory: float = 0.8,
        columns: str | Sequence[str] = (),
    ) -> None:
        self._seed, self._target, self._pass_reward, self._memory = seed, target, float(pass_reward), memory
        self._others = _features(tasks, columns) if columns else None
        """The other models' pass rates, with one row for each task."""
        if not (0 <= target <= 1 and 0 <= memory <= 1):
            raise InputError("`target` and `memory` lie between 0 and 1")
        if self._others is not None and (self._others.shape[1] > 2 or self._others.min() < 0 or self._others.max() > 1):
            raise InputError("`columns` names one or two columns of pass rates, between 0 and 1")
        self._counts = np.zeros((len(tasks), 2), np.float32)  # The columns count passes and failures.
        self._fit = [0.0, 0.0]
        """The running sums of a least-squares fit of where this model lies between the weaker and the stronger."""

    def _posterior(self, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the two Beta parameters of each row's pass rate."""
        counts = self._counts[rows].astype(np.float64) + 1
        if self._others is not None:
            weak, strong = self._others[rows, 0], self._others[rows, -1]
            prior = np.clip(weak + (strong - weak) * (self._fit[0] / self._fit[1] if self._fit[1] else 0.5), 0, 1)
            counts += self._PRIOR_SAMPLES * np.stack([prior, 1 - prior], axis=1)
        return counts

    def pick(self, epoch: int, index: int, count: int) -> Sequence[int]:
        rng, size, candidates = _rng(self._seed, epoch, index), len(self._counts), max(self._CANDIDATES, 8 * count)
        # Only a random sample of a large set is considered, so a pick takes the same time at any size.
        rows = np.arange(size) if size <= candidates else np.unique(rng.randint(size, size=candidates))
        distance = abs(rng.beta(*self._posterior(rows).T) - self._target)
        return [int(row) for row in rows[np.argsort(distance, kind="stable")[:count]]]

    def feedback(self, row: int, rewards: Sequence[float]) -> None:
        passes = sum(reward >= self._pass_reward for reward in rewards)
        self._counts[row] = self._memory * self._counts[row] + (passes, len(rewards) - passes)
        if self._others is not None:
            weak, gap = float(self._others[row, 0]), float(self._others[row, -1] - self._others[row, 0])
            terms = (gap * (passes / len(rewards) - weak), gap * gap)
            self._fit = [0.995 * old + new for old, new in zip(self._fit, terms, strict=True)]

    def state_dict(self) -> dict[str, Any]:
        rows = np.flatnonzero(self._counts[:, 0] + self._counts[:, 1])
        arrays = {"rows": rows.astype("<u4"), "counts": self._counts[rows].astype("<f4")}
        return {name: base64.b64encode(array.tobytes()).decode() for name, array in arrays.items()} | {"fit": self._fit}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        rows = np.frombuffer(base64.b64decode(state["rows"]), "<u4")
        self._counts[rows] = np.frombuffer(base64.b64decode(state["counts"]), "<f4").reshape(-1, 2)
        self._fit = list(state["fit"])


def _rng(*seeds: int) -> np.random.RandomState:
    """Return numpy's legacy generator, whose output never changes, so that an upgrade cannot reorder an epoch."""
    return np.random.RandomState([seed % 2**32 for seed in seeds])


def _features(tasks: Sequence[Task], columns: str | Sequence[str]) -> NDArray[np.float64]:
    """Return the numbers in `columns`, as a matrix with one row for each task."""
    names = [columns] if isinstance(columns, str) else columns
    if not names:
        raise InputError("`columns` is empty")
    features = np.empty((len(tasks), len(names)))
    for row, task in enumerate(tasks):
        features[row] = [_number(task, name) for name in names]
    return features


def _number(task: Task, name: str) -> float:
    value = column_of(task.data, name)
    try:
        # The MATH data set writes "Level 3".
        number = float(value.lower().removeprefix("level") if isinstance(value, str) else value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"task {task.id!r} has {value!r:.40} in column {name!r}, where a number is needed")
    return number
