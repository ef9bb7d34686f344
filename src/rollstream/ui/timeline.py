"""The journal folded into time series of a fixed size: as the run grows, neighbouring buckets merge."""

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from rollstream.wire.journal import Outcome, Record, Retried, Sealed

_BUCKETS = 128
_FIRST_WIDTH = 0.25
_LONGEST_GAP = 600.0
"""A longer silence counts as this long, so that a run resumed the next day is not two specks and a void."""
_DEAD_KEPT = 100
_GROUPS_A_POINT = 2


class Timeline:
    def __init__(self) -> None:
        self.position = 0
        self.dead: dict[int, Outcome] = {}
        """The latest of the tasks that are dead now, by their number."""
        self._buckets: dict[int, Counter[str]] = {}
        self._width = _FIRST_WIDTH
        self._clock, self._last_time = 0.0, math.inf
        self._unsealed: dict[int, int] = {}
        """The oldest version in each delivered group that no step has yet, by offset."""

    async def add(self, records: Sequence[Record], step_of: Callable[[int], Awaitable[int]]) -> None:
        """`step_of` gives the trainer's step that a version of the weights came from."""
        for record in records:
            sums = await self._staleness(record, step_of) if isinstance(record, Sealed) else {}
            self._clock, self._last_time, self.position = self._at(record.time), record.time, record.position
            if isinstance(record, Outcome):
                sums = _sums(record)
                self._remember(record)
            elif isinstance(record, Retried):
                self.dead.pop(record.seq, None)
            while self._clock >= self._width * _BUCKETS:
                self._buckets, self._width = _merged(self._buckets, lambda index: index // 2), self._width * 2
            self._buckets.setdefault(int(self._clock / self._width), Counter()).update(sums)

    def points(self, now: float | None = None) -> list[dict[str, Any]]:
        """Each is the mean over an equal span that ends at its `seconds`. With `now`, they go on to the present."""
        span = self._clock if now is None else self._at(now)
        groups = sum(bucket["groups"] for bucket in self._buckets.values())
        if not groups:
            return []
        # Fewer points where there are few groups, or the throughput would be a row of spikes.
        wanted = max(1, min(_BUCKETS, groups // _GROUPS_A_POINT))
        buckets = int(span / self._width) + 1
        merge = math.ceil(buckets / wanted)
        # What is left over joins the last point, whose rate would otherwise be that of a sliver.
        count = max(1, (buckets - 1) // merge)
        merged = _merged(self._buckets, lambda index: min(index // merge, count - 1))
        edges = [index * merge * self._width for index in range(count)] + [max(span, self._width)]
        return [_point(merged.get(index, Counter()), edges[index], edges[index + 1]) for index in range(count)]

    def _at(self, time: float) -> float:
        return self._clock + min(max(time - self._last_time, 0), _LONGEST_GAP)

    def _remember(self, outcome: Outcome) -> None:
        if outcome.offset:
            self._unsealed[outcome.offset] = outcome.summary.oldest_version
        elif outcome.outcome == "dead":
            self.dead[outcome.seq] = outcome
            if len(self.dead) > _DEAD_KEPT:
                del self.dead[next(iter(self.dead))]

    async def _staleness(self, step: Sealed, step_of: Callable[[int], Awaitable[int]]) -> dict[str, float]:
        versions = Counter(self._unsealed[offset] for offset in step.offsets if offset in self._unsealed)
        lags = [max(0, step.step - 1 - await step_of(version)) * count for version, count in versions.items()]
        for offset in step.offsets:
            self._unsealed.pop(offset, None)
        return {"staleness": sum(lags), "staleness_of": versions.total()}


def _sums(outcome: Outcome) -> dict[str, float]:
    """A mean is kept as `name` and `name_of`: its sum and its count."""
    summary = outcome.summary
    reward = "reward" if outcome.kind == "train" else "eval_reward"
    sums = {"groups": 1, "tokens": summary.tokens, reward: sum(summary.rewards), f"{reward}_of": len(summary.rewards)}
    if outcome.kind == "train":
        length = "length" if outcome.outcome == "delivered" else "dropped_length"
        sums |= {length: summary.tokens, f"{length}_of": summary.samples}
    return sums


def _point(sums: Counter[str], start: float, end: float) -> dict[str, Any]:
    means = ("reward", "eval_reward", "length", "dropped_length", "staleness")
    point = {name: sums[name] / sums[f"{name}_of"] if sums[f"{name}_of"] else None for name in means}
    return point | {"seconds": end, "throughput": sums["tokens"] / (end - start)}


def _merged(buckets: dict[int, Counter[str]], into: Callable[[int], int]) -> dict[int, Counter[str]]:
    merged: dict[int, Counter[str]] = {}
    for index, sums in buckets.items():
        merged.setdefault(into(index), Counter()).update(sums)
    return merged
