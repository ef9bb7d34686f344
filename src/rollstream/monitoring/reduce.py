"""Metrics reduce from experience to sample to task to batch, so each sample and each task weighs the same.

A name that ends in `:sum`, `:min`, `:max` or `:last` is reduced that way at every level, any other by its mean.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from operator import attrgetter

from rollstream.store.tasks.batches import Tally
from rollstream.wire import Experience, Group
from rollstream.wire.journal import Summary

_REDUCERS: dict[str, Callable[[Sequence[float]], float]] = {"sum": sum, "min": min, "max": max, "last": lambda v: v[-1]}
_sample = attrgetter("sample")


@lru_cache(maxsize=1024)
def _how(name: str) -> str:
    _, colon, suffix = name.rpartition(":")
    return suffix if colon and suffix in _REDUCERS else "mean"


def reduce(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            columns.setdefault(name, []).append(value)
    return {
        name: sum(values) / len(values) if (how := _how(name)) == "mean" else _REDUCERS[how](values)
        for name, values in columns.items()
    }


def of_batch(tallies: Mapping[str, Tally]) -> dict[str, float]:
    return {
        name: tally.sum / tally.count if (how := _how(name)) == "mean" else getattr(tally, how)
        for name, tally in sorted(tallies.items())
    }


def by_sample(group: Group) -> list[list[Experience]]:
    return [list(turns) for _, turns in groupby(group.experiences, key=_sample)]


def reward_of(turns: Sequence[Experience]) -> float | None:
    """A sample's reward: the mean over those of its experiences that have one."""
    if len(turns) == 1:
        return turns[0].reward
    rewards = [turn.reward for turn in turns if turn.reward is not None]
    return sum(rewards) / len(rewards) if rewards else None


def _of_sample(turns: Sequence[Experience]) -> dict[str, float]:
    rows, tokens = [], 0
    for turn in turns:
        rows.append({**turn.metrics} if turn.reward is None else {**turn.metrics, "reward": turn.reward})
        tokens += len(turn.response_ids)
    row = rows[0] if len(rows) == 1 else reduce(rows)
    row["response_tokens"], row["truncated"] = tokens, turns[-1].finish_reason == "length"
    return row


def summarize(group: Group) -> Summary:
    samples = [_of_sample(turns) for turns in by_sample(group)]
    versions = [version for experience in group.experiences for _, _, version in experience.spans] or [0]
    return Summary(
        rewards=[sample["reward"] for sample in samples if math.isfinite(sample.get("reward", math.nan))],
        metrics={name: float(value) for name, value in reduce(samples).items() if math.isfinite(value)},
        samples=len(samples),
        tokens=int(sum([sample["response_tokens"] for sample in samples])),
        oldest_version=min(versions),
        newest_version=max(versions),
        taskset=group.task.taskset,
        row=group.task.row,
    )
