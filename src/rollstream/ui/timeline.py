"""Aggregates the journal into time series of a fixed size: as the run grows, neighbouring buckets are merged."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from rollstream.wire.journal import Outcome, Published, Record, Retried, Sealed

_BUCKETS = 128
_FIRST_WIDTH = 0.25
_LONGEST_GAP = 600.0
"""The most seconds that a gap between records counts for, so that an overnight stop does not fill the charts."""
_DEAD_KEPT = 100
_VERSIONS_KEPT = 4096
_GROUPS_PER_POINT = 8
_MEANS = ("reward", "eval_reward", "length", "dropped_length", "staleness")


class Timeline:
    """The time series behind the dashboard's charts, and the latest dead tasks."""

    def __init__(self) -> None:
        self.position = 0
        self.dead: dict[int, Outcome] = {}
        """The latest of the tasks that are dead now, by their `seq`."""
        self._buckets: dict[int, Counter[str]] = {}
        self._width = _FIRST_WIDTH
        self._clock, self._last_time = 0.0, math.inf
        self._unsealed: dict[int, int] = {}
        """The oldest version in each delivered group that belongs to no step yet, by offset."""
        self._steps = {0: 0}
        """The trainer's step that each version came from."""

    def add(self, records: Sequence[Record]) -> None:
        for record in records:
            self._clock, self._last_time, self.position = self._clock_at(record.time), record.time, record.position
            while self._clock >= self._width * _BUCKETS:
                self._buckets, self._width = _merged(self._buckets, 2), self._width * 2
            bucket = self._buckets.setdefault(int(self._clock / self._width), Counter())
            match record:
                case Outcome():
                    bucket.update(_sums(record))
                    self._remember(record)
                case Sealed():
                    bucket.update(self._staleness(record))
                case Published():
                    _keep_latest(self._steps, record.version, record.step, _VERSIONS_KEPT)
                case Retried():
                    self.dead.pop(record.seq, None)

    def points(self, now: float | None = None) -> list[dict[str, Any]]:
        """Return moving averages, each over a span that ends at its `seconds`. With `now`, they extend to that time."""
        span = max(self._clock if now is None else self._clock_at(now), self._width)
        merge = int(span / self._width) // _BUCKETS + 1
        buckets, width = _merged(self._buckets, merge), self._width * merge
        count, groups = int(span / width) + 1, sum(bucket["groups"] for bucket in buckets.values())
        if not groups:
            return []
        # The window is wider where there are few groups, or else the throughput would be a row of spikes.
        window = max(2, min(count * _GROUPS_PER_POINT // groups, count // 8))
        points = []
        for index in range(count):
            first, end = max(0, index + 1 - window), min((index + 1) * width, span)
            sums: Counter[str] = Counter()
            for earlier in range(first, index + 1):
                sums.update(buckets.get(earlier, {}))
            own = buckets.get(index, Counter())
            means = {name: sums[name] / sums[f"{name}_of"] if own[f"{name}_of"] else None for name in _MEANS}
            points.append(means | {"seconds": end, "throughput": sums["tokens"] / (end - first * width)})
        return points

    def _clock_at(self, time: float) -> float:
        """Convert a wall-clock time to seconds on the charts' axis, on which long gaps are shortened."""
        return self._clock + min(max(time - self._last_time, 0), _LONGEST_GAP)

    def _remember(self, outcome: Outcome) -> None:
        if outcome.offset:
            self._unsealed[outcome.offset] = outcome.summary.oldest_version
        elif outcome.outcome == "dead":
            _keep_latest(self.dead, outcome.seq, outcome, _DEAD_KEPT)

    def _staleness(self, step: Sealed) -> dict[str, int]:
        """Return the sum and the count of the staleness, in steps, of a sealed step's groups."""
        lags = []
        for offset, layout in zip_longest(step.offsets, step.layouts):
            lowest = self._unsealed.pop(offset, None)
            # After a trainer's restore the lowest version may not be the oldest, but an old record has nothing else.
            versions = layout.versions if layout and layout.lengths else [lowest]
            if steps := [self._steps[version] for version in versions if version in self._steps]:
                lags.append(max(0, step.step - 1 - min(steps)))
        return {"staleness": sum(lags), "staleness_of": len(lags)}


def _keep_latest(kept: dict[int, Any], key: int, value: object, limit: int) -> None:
    kept[key] = value
    if len(kept) > limit:
        del kept[next(iter(kept))]


def _sums(outcome: Outcome) -> dict[str, float]:
    """Return what an outcome adds to its bucket. A mean is kept as its sum, `NAME`, and its count, `NAME_of`."""
    summary = outcome.summary
    reward = "reward" if outcome.kind == "train" else "eval_reward"
    sums = {"groups": 1, "tokens": summary.tokens, reward: sum(summary.rewards), f"{reward}_of": len(summary.rewards)}
    if outcome.kind == "train":
        length = "length" if outcome.outcome == "delivered" else "dropped_length"
        sums |= {length: summary.tokens, f"{length}_of": summary.samples}
    return sums


def _merged(buckets: dict[int, Counter[str]], factor: int) -> dict[int, Counter[str]]:
    """Return the buckets with every `factor` neighbours merged into one."""
    merged: dict[int, Counter[str]] = {}
    for index, sums in buckets.items():
        merged.setdefault(index // factor, Counter()).update(sums)
    return merged
