"""Measures over time, in a fixed number of buckets: as the run grows, neighbouring buckets are merged."""

from collections.abc import Mapping
from typing import NamedTuple

from rollstream.ui.index.measures import TOKENS, Measure, MeasureTotals

_BUCKETS = 128
_FIRST_WIDTH = 0.25
_GROUPS_PER_POINT = 4
_FEWEST_POINTS = 8


class Interval(NamedTuple):
    """The outcomes between two times, in seconds on the charts' axis."""

    start: float
    end: float
    totals: MeasureTotals

    def value(self, name: str, taskset: str | None = None) -> float | None:
        if name == "throughput":
            return (self.totals.get(TOKENS, taskset) or 0) / (self.end - self.start)
        return self.totals.get(name, taskset)


class Timeline:
    """The data behind the charts by time."""

    def __init__(self) -> None:
        self.groups = 0
        self._buckets: dict[int, MeasureTotals] = {}
        self._width = _FIRST_WIDTH

    def add(self, seconds: float, taskset: str, measures: Mapping[str, Measure]) -> None:
        while seconds >= self._width * _BUCKETS:
            self._buckets, self._width = self._merged(2), self._width * 2
        if (number := int(seconds / self._width)) not in self._buckets:
            self._buckets[number] = MeasureTotals()
        self._buckets[number].add(taskset, measures)
        self.groups += TOKENS in measures

    def intervals(self, seconds: float) -> list[Interval]:
        """Split the first `seconds` into intervals of one length, but for the last."""
        if not self.groups:
            return []
        count = int(seconds / self._width) + 1
        # Intervals are longer where there are few groups, or else the throughput would be a row of spikes.
        wanted = min(_BUCKETS, max(_FEWEST_POINTS, self.groups // _GROUPS_PER_POINT))
        factor = -(-count // wanted)
        buckets, width, end = self._merged(factor), self._width * factor, self._width * count
        return [
            Interval(number * width, min((number + 1) * width, end), buckets.get(number) or MeasureTotals())
            for number in range(-(-count // factor))
        ]

    def _merged(self, factor: int) -> dict[int, MeasureTotals]:
        """Return the buckets with every `factor` neighbours merged into one."""
        if factor == 1:
            return self._buckets
        merged: dict[int, MeasureTotals] = {}
        for number, totals in sorted(self._buckets.items()):
            merged.setdefault(number // factor, MeasureTotals()).merge(totals)
        return merged
