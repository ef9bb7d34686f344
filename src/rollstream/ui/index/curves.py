"""The charts' curves by step and by time, the evals, and the comparison of some steps with those before them."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from rollstream.ui.index.lists import Count
from rollstream.ui.index.outcomes import ALL_SETS, OutcomeIndex

Point = tuple[float, float, float, float, float]
"""The first and last step, or the start and end in seconds; the value; and the least and greatest of any one step."""

MATCHES = "matches"
"""The name of the curve of the share of delivered samples that match a search."""
_MAX_POINTS = 300
_FEWEST_STEPS_COMPARED = 5
_OVERVIEW_NAMES = ("reward", "eval_reward", "length", "dropped_length", "staleness", "throughput")


class CurveQuery(msgspec.Struct, forbid_unknown_fields=True):
    """Which curves to draw."""

    name: list[str] = []
    axis: Literal["step", "time"] = "step"
    by_set: bool = False
    first: Count = 0
    last: Count | None = None
    """The last step to draw. By default it is the latest."""
    search: str = ""


def curves(index: OutcomeIndex, query: CurveQuery, now: float | None = None) -> list[dict[str, Any]]:
    """Return each curve that has points, with its `name` and `taskset`. With `now`, those by time extend to then."""
    sets = list(index.tasksets.items())
    last = index.last_step if query.last is None else query.last
    width = max(1, -(-(last - query.first) // _MAX_POINTS))
    intervals = index.timeline.intervals(index.seconds_at(now)) if query.axis == "time" else []
    found = []
    for name in query.name:
        for taskset, number in sets if query.by_set and name != "step_seconds" else [(None, ALL_SETS)]:
            if name == MATCHES:
                points = _matches(index, query, taskset, last, intervals[0].end if intervals else width)
            elif query.axis == "step":
                points = _by_step(index, name, number, query.first, last, width)
            else:
                values = ((one, one.value(name, taskset)) for one in intervals)
                points = [(one.start, one.end, value, value, value) for one, value in values if value is not None]
            if points:
                found.append({"name": name, "taskset": taskset, "points": points})
    return found


def _by_step(index: OutcomeIndex, name: str, taskset: int, first: int, last: int, width: int) -> list[Point]:
    rows = index.db.execute(
        "SELECT min(step), max(step), sum(value * weight) / sum(weight), min(value), max(value) FROM step_measures"
        " WHERE name = ? AND taskset = ? AND step BETWEEN ? AND ? GROUP BY (step - 1) / ?",
        (index.names.get(name), taskset, first, last, width),
    )
    return [tuple(row) for row in rows]


def _matches(index: OutcomeIndex, query: CurveQuery, taskset: str | None, last: int, width: float) -> list[Point]:
    if query.axis == "step":
        ends, within, bucket = "min(step), max(step)", "step BETWEEN :first AND :last", "(step - 1) / :width"
    else:
        bucket = "CAST(seconds / :width AS INTEGER)"
        ends, within = f"{bucket} * :width, ({bucket} + 1) * :width", "1"
    rows = index.db.execute(
        f"SELECT {ends}, avg(hit), avg(hit), avg(hit) FROM searched JOIN outcomes USING (position)"
        " WHERE search = :search AND hit IS NOT NULL AND outcome = 'delivered' AND NOT superseded"
        f" AND coalesce(taskset = :taskset, 1) AND {within} GROUP BY {bucket}",
        {"search": query.search, "taskset": taskset, "first": query.first, "last": last, "width": width},
    )
    return [tuple(row) for row in rows]


def evaluations(index: OutcomeIndex) -> list[dict[str, Any]]:
    """Return the evals as `eval --past` has them, each with the `seconds` at which its last task ended."""
    ends = "SELECT taskset, step, max(seconds) FROM outcomes WHERE kind = 'eval' AND NOT superseded GROUP BY 1, 2"
    seconds = {(name, step): end for name, step, end in index.db.execute(ends)}
    return [
        msgspec.to_builtins(one) | {"heading": one.heading(), "seconds": seconds.get((one.name, one.step))}
        for one in index.evals.evaluations()
    ]


def overview_points(index: OutcomeIndex, now: float | None) -> list[dict[str, float | None]]:
    """Return the main measures by time, as the route `/api/overview` has them."""
    intervals = index.timeline.intervals(index.seconds_at(now))
    return [{name: one.value(name) for name in _OVERVIEW_NAMES} | {"seconds": one.end} for one in intervals]


def comparison(index: OutcomeIndex, first: int, last: int) -> dict[str, Any]:
    """Return every measure over these steps and over the steps before them, with the greatest change first."""
    last = min(last, index.last_step)
    earlier = max(1, first - max(_FEWEST_STEPS_COMPARED, last - first + 1)), first - 1

    def values(name: str, taskset: int) -> Sequence[float | None]:
        found = (_by_step(index, name, taskset, *steps, 2**62) for steps in (earlier, (first, last)))
        return [points[0][2] if points else None for points in found]

    def groups(taskset: int) -> Sequence[float]:
        total = "SELECT total(value) FROM step_measures WHERE name = ? AND taskset = ? AND step BETWEEN ? AND ?"
        name = index.names.get("groups:sum")
        return [index.db.execute(total, (name, taskset, *steps)).fetchone()[0] for steps in (earlier, (first, last))]

    in_all = groups(ALL_SETS)
    tasksets = {
        name: {
            "share": [part / whole if whole else None for part, whole in zip(counts, in_all, strict=True)],
            "reward": values("reward", number),
        }
        for name, number in index.tasksets.items()
        if any(counts := groups(number))
    }
    measures = {name: pair for name in index.names if (pair := values(name, ALL_SETS)) != [None, None]}
    return {
        "earlier": earlier if first > 1 else None,
        "measures": dict(sorted(measures.items(), key=lambda item: -_size_of_change(index, *item))),
        "tasksets": tasksets,
    }


def _size_of_change(index: OutcomeIndex, name: str, pair: Sequence[float | None]) -> float:
    """Return a change as a share of the range that the measure has had in the run, so that any two can be compared."""
    before, after = pair
    if before is None or after is None:
        return 1
    ((*_, low, high),) = _by_step(index, name, ALL_SETS, 0, index.last_step, 2**62)
    return abs(after - before) / (high - low) if high > low else 0
