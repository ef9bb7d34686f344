"""Eval scores, from the journal's summaries: no payload is decoded.

pass@k, best@k and worst@k are the exact means over all ways to choose k of a task's n samples, so they are unbiased and
need no bootstrap. A score is the mean over tasks, and its standard error is that of this mean.
"""

import math
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from rollstream.monitoring.reduce import reduce
from rollstream.store.log.history import History
from rollstream.wire.journal import Outcome, Retried, Submitted

_BATCH_ID = re.compile(r"eval/v(\d+)/(.+)/\d+", re.DOTALL)
_SUBMITTED_FILE = re.compile(r"(.+-[0-9a-f]{8})/\d+", re.DOTALL)


def eval_batch_id(name: str, version: int, part: int) -> str:
    """Batches whose ids differ only in `part` are scored together."""
    return f"eval/v{version}/{name}/{part}"


@dataclass(frozen=True)
class Score:
    mean: float
    stderr: float | None
    """None where there is only one task."""

    def __str__(self) -> str:
        return f"{self.mean:.3f}" if self.stderr is None else f"{self.mean:.3f} +/- {self.stderr:.3f}"


@dataclass(frozen=True)
class Evaluation:
    """One pass over one eval set."""

    name: str
    version: int | None
    """The version at which it was begun, where the run began it."""
    versions: tuple[int, int] | None
    """The oldest and newest version that really sampled its tokens."""
    tasks: int
    scored: int
    failed: dict[str, int]
    """The tasks that have no score, by outcome. They are left out of the scores, never counted as 0."""
    pending: int
    scores: dict[str, Score]
    metrics: dict[str, float]

    def heading(self) -> str:
        oldest, newest = self.versions or (self.version, self.version)
        label = f" at version {oldest}" if oldest == newest else f" at versions {oldest}-{newest}"
        counts = [f"{count:,} {what}" for what, count in (*self.failed.items(), ("pending", self.pending)) if count]
        counts.insert(0, f"{self.scored:,} of {self.tasks:,} tasks")
        return f"{self.name}{'' if oldest is None else label} ({', '.join(counts)})"

    def line(self) -> str:
        """The heading, mean@n and pass@n."""
        names = [name for name in self.scores if name.startswith(("mean@", "pass@"))]
        return f"{self.heading()}: {', '.join(f'{n} {self.scores[n]}' for n in names[:1] + names[-1:]) or 'no score'}"


def pass_at(k: int, samples: int, passes: int) -> float:
    """The chance that k of the samples, drawn without replacement, include a pass (Chen et al., 2021)."""
    return 1 - math.comb(samples - passes, k) / math.comb(samples, k)


@lru_cache(maxsize=256)
def _chances(samples: int, k: int) -> list[float]:
    """For each rank from the lowest, the chance that it is the highest of k."""
    total = math.comb(samples, k)
    return [math.comb(rank, k - 1) / total for rank in range(samples)]


def best_at(k: int, rewards: Sequence[float]) -> float:
    return math.fsum(chance * reward for chance, reward in zip(_chances(len(rewards), k), sorted(rewards), strict=True))


def score(tasks: Sequence[Sequence[float]], pass_reward: float = 1.0) -> dict[str, Score]:
    """From each task's rewards. k is 1, 2, 4, ... and n, where n is the fewest samples that any task has."""
    if not tasks:
        return {}
    n = min(map(len, tasks))
    ks = [*(2**power for power in range(n.bit_length()) if 2**power < n), n]
    passes = [sum(reward >= pass_reward for reward in rewards) for rewards in tasks]
    values = {f"mean@{n}": [statistics.fmean(rewards) for rewards in tasks]}
    values |= {f"pass@{k}": [pass_at(k, len(r), count) for r, count in zip(tasks, passes, strict=True)] for k in ks}
    values |= {f"best@{k}": [best_at(k, rewards) for rewards in tasks] for k in ks[1:]}
    values |= {f"worst@{k}": [0 - best_at(k, [-reward for reward in rewards]) for rewards in tasks] for k in ks[1:]}
    return {name: _over_tasks(column) for name, column in values.items()}


def _over_tasks(values: Sequence[float]) -> Score:
    mean, count = statistics.fmean(values), len(values)
    squares = math.fsum((value - mean) ** 2 for value in values)
    return Score(mean, math.sqrt(squares / (count - 1) / count) if count > 1 else None)


def _round_of(batch_id: str) -> tuple[str, int | None]:
    if match := _BATCH_ID.fullmatch(batch_id):
        return match[2], int(match[1])
    return match[1] if (match := _SUBMITTED_FILE.fullmatch(batch_id)) else batch_id, None


async def evaluations(history: History, pass_reward: float = 1.0) -> list[Evaluation]:
    """Every eval of the run so far, oldest first. An eval batch that a script submitted is one by itself."""
    sizes: Counter[tuple[str, int | None]] = Counter()
    ended: dict[tuple[str, int | None], dict[tuple[str, str], Outcome]] = {}
    async for records in history.replay():
        for record in records:
            if isinstance(record, Submitted) and record.kind == "eval":
                sizes[_round_of(record.batch)] += record.size
            elif isinstance(record, Outcome) and record.kind == "eval":
                ended.setdefault(_round_of(record.batch), {})[record.batch, record.task_id] = record
            elif isinstance(record, Retried):
                ended.get(_round_of(record.batch), {}).pop((record.batch, record.task_id), None)
    return [_evaluation(*key, size, list(ended.get(key, {}).values()), pass_reward) for key, size in sizes.items()]


def _evaluation(name: str, version: int | None, size: int, outcomes: list[Outcome], pass_reward: float) -> Evaluation:
    outcomes.sort(key=lambda outcome: outcome.seq)
    summaries = [outcome.summary for outcome in outcomes if outcome.outcome == "evaluated"]
    rewards = [summary.rewards for summary in summaries if summary.rewards]
    failed = Counter(outcome.outcome for outcome in outcomes if outcome.outcome != "evaluated")
    unscored = {"without a reward": len(summaries) - len(rewards)}
    versions = [version for summary in summaries for version in (summary.oldest_version, summary.newest_version)]
    return Evaluation(
        name=name,
        version=version,
        versions=(min(versions), max(versions)) if versions else None,
        tasks=size,
        scored=len(rewards),
        failed={what: count for what, count in (*failed.items(), *unscored.items()) if count},
        pending=size - len(outcomes),
        scores=score(rewards, pass_reward),
        metrics=reduce(summary.metrics for summary in summaries),
    )
