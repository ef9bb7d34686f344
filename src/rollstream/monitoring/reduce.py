"""Reduces metrics from experience to sample to task to batch, so that each sample and each task weighs the same.

A metric whose name ends in `:sum`, `:min`, `:max` or `:last` is reduced that way at every level. Any other is averaged.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from operator import attrgetter

import numpy as np

from rollstream.store.tasks.batches import Tally
from rollstream.wire import Experience, Group
from rollstream.wire.journal import Summary

_REDUCERS: dict[str, Callable[[Sequence[float]], float]] = {"sum": sum, "min": min, "max": max, "last": lambda v: v[-1]}
_sample = attrgetter("sample")


@lru_cache(maxsize=1024)
def _reducer_name(name: str) -> str:
    _, colon, suffix = name.rpartition(":")
    return suffix if colon and suffix in _REDUCERS else "mean"


def reduce(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Reduce each metric over the rows that have it."""
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            columns.setdefault(name, []).append(value)
    return {
        name: sum(values) / len(values) if (reducer := _reducer_name(name)) == "mean" else _REDUCERS[reducer](values)
        for name, values in columns.items()
    }


def of_batch(tallies: Mapping[str, Tally]) -> dict[str, float]:
    """Return a batch's metrics from the running tallies of its tasks' metrics."""
    return {
        name: tally.sum / tally.count if (reducer := _reducer_name(name)) == "mean" else getattr(tally, reducer)
        for name, tally in sorted(tallies.items())
    }


def by_sample(group: Group) -> list[list[Experience]]:
    """Split a group's experiences into one list for each sample."""
    return [list(turns) for _, turns in groupby(group.experiences, key=_sample)]


def reward_of(turns: Sequence[Experience]) -> float | None:
    """Return a sample's reward, which is the mean over those of its experiences that have one."""
    if len(turns) == 1:
        return turns[0].reward
    rewards = [turn.reward for turn in turns if turn.reward is not None]
    return sum(rewards) / len(rewards) if rewards else None


def _sample_metrics(turns: Sequence[Experience]) -> dict[str, float]:
    rows, tokens = [], 0
    for turn in turns:
        rows.append({**turn.metrics} if turn.reward is None else {**turn.metrics, "reward": turn.reward})
        tokens += len(turn.response_ids)
    row = rows[0] if len(rows) == 1 else reduce(rows)
    row["response_tokens"], row["truncated"] = tokens, turns[-1].finish_reason == "length"
    return row


def mean_logprob(group: Group) -> float | None:
    """Return the mean logprob of a group's tokens to train on, or None if there are none or it is not finite."""
    parts = [one.logprobs if one.mask is None else one.logprobs[one.mask] for one in group.experiences]
    if not parts or not len(logprobs := np.concatenate(parts)):
        return None
    mean = float(logprobs.sum(dtype=float)) / len(logprobs)
    return mean if math.isfinite(mean) else None


def summarize(group: Group) -> Summary:
    """Return the summary of a group that goes in the journal: its rewards, metrics, size and range of versions."""
    samples = [_sample_metrics(turns) for turns in by_sample(group)]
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
