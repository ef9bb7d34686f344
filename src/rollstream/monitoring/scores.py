"""Computes eval scores from the journal's summaries, without decoding any group.

pass@k, best@k and worst@k are the exact means over all ways to choose k of a task's n samples, so they are unbiased and
need no bootstrap. A score is the mean over tasks, and its standard error is that of this mean.
"""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from rollstream.config import Config
from rollstream.monitoring.reduce import reduce
from rollstream.store.log.history import History
from rollstream.wire.batch_ids import eval_key
from rollstream.wire.journal import Outcome, Published, Record, Retried, Rewound, Submitted


@dataclass(frozen=True)
class Score:
    """One score of an eval. As text it reads like `0.250 +/- 0.031`."""

    mean: float
    """The mean over the scored tasks."""
    stderr: float | None
    """The standard error of that mean, or None if there is only one task."""

    def __str__(self) -> str:
        return f"{self.mean:.3f}" if self.stderr is None else f"{self.mean:.3f} +/- {self.stderr:.3f}"


@dataclass(frozen=True)
class Evaluation:
    """The result of one pass over one eval set. `Run.evaluations` returns these."""

    name: str
    """The eval set's name, or the id of a batch that was submitted with `kind="eval"`."""
    version: int | None
    """The version of the weights at which the run began this eval, or None if a script or a command submitted it."""
    versions: tuple[int, int] | None
    """The oldest and the newest version that sampled its tokens, or None if no task has been evaluated."""
    tasks: int
    """The number of tasks submitted."""
    scored: int
    """The number of tasks that the scores cover."""
    failed: dict[str, int]
    """The number of finished tasks with no score, by outcome or as `without a reward`. They never count as 0."""
    pending: int
    """The number of tasks that have no outcome yet."""
    scores: dict[str, Score]
    """The scores, named like `mean@8`, `pass@4`, `best@4` and `worst@4`. docs/evaluation.md defines them."""
    metrics: dict[str, float]
    """The metrics of the evaluated tasks, with each task weighing the same."""
    step: int | None = None
    """The trainer's step of the weights evaluated, which is 0 for the config's model.

    It is the step of `version`, or without one that of the oldest of `versions`. It is None only where it is unknown.
    """
    last_step: int | None = None
    """The step of the newest of `versions`. It differs from `step` only if other weights came during the eval."""
    abandoned: bool = False
    """Whether the trainer has since gone back to before `step`. The set's next eval at that step replaces this one."""

    def heading(self) -> str:
        """Return the name, weights and counts as text, such as `held at step 3, version 4 (2 of 3 tasks, 1 dead)`.

        Version 0 is the config's model, which is given no step.
        """
        oldest, newest = self.versions or (self.version, self.version)
        weights = []
        if self.step is not None and (self.step or oldest):
            steps = (
                f"step {self.step}" if self.last_step in (None, self.step) else f"steps {self.step}-{self.last_step}"
            )
            weights.append(f"abandoned {steps}" if self.abandoned else steps)
        if oldest is not None:
            weights.append(f"version {oldest}" if oldest == newest else f"versions {oldest}-{newest}")
        counts = [f"{count:,} {what}" for what, count in (*self.failed.items(), ("pending", self.pending)) if count]
        counts.insert(0, f"{self.scored:,} of {self.tasks:,} tasks")
        return f"{self.name}{' at ' if weights else ''}{', '.join(weights)} ({', '.join(counts)})"

    def line(self) -> str:
        """Return the heading, mean@n and pass@n as one line of text."""
        names = [name for name in self.scores if name.startswith(("mean@", "pass@"))]
        return f"{self.heading()}: {', '.join(f'{n} {self.scores[n]}' for n in names[:1] + names[-1:]) or 'no score'}"


def pass_reward_of(config: Config | None) -> float:
    """Return the least reward that counts as a pass in a run's evals."""
    return config.eval.pass_reward if config and config.eval else 1.0


def pass_at(k: int, samples: int, passes: int) -> float:
    """Return the chance that k of the samples, drawn without replacement, include a pass (Chen et al., 2021)."""
    return 1 - math.comb(samples - passes, k) / math.comb(samples, k)


@lru_cache(maxsize=256)
def _rank_probabilities(samples: int, k: int) -> list[float]:
    """Return for each sample, from the lowest reward up, the chance that it is the highest of k drawn."""
    total = math.comb(samples, k)
    return [math.comb(rank, k - 1) / total for rank in range(samples)]


def best_at(k: int, rewards: Sequence[float]) -> float:
    """Return the expected highest of k rewards drawn without replacement."""
    return math.fsum(
        chance * reward for chance, reward in zip(_rank_probabilities(len(rewards), k), sorted(rewards), strict=True)
    )


def score(tasks: Sequence[Sequence[float]], pass_reward: float = 1.0) -> dict[str, Score]:
    """Compute the scores from each task's rewards. k is 1, 2, 4, ... and n, the fewest samples that any task has."""
    if not tasks:
        return {}
    n = min(map(len, tasks))
    ks = [*(2**power for power in range(n.bit_length()) if 2**power < n), n]
    passes = [sum(reward >= pass_reward for reward in rewards) for rewards in tasks]
    values = {f"mean@{n}": [statistics.fmean(rewards) for rewards in tasks]}
    values |= {f"pass@{k}": [pass_at(k, len(r), count) for r, count in zip(tasks, passes, strict=True)] for k in ks}
    values |= {f"best@{k}": [best_at(k, rewards) for rewards in tasks] for k in ks[1:]}
    values |= {f"worst@{k}": [0 - best_at(k, [-reward for reward in rewards]) for rewards in tasks] for k in ks[1:]}
    return {name: _mean_over_tasks(column) for name, column in values.items()}


def _mean_over_tasks(values: Sequence[float]) -> Score:
    mean, count = statistics.fmean(values), len(values)
    squares = math.fsum((value - mean) ** 2 for value in values)
    return Score(mean, math.sqrt(squares / (count - 1) / count) if count > 1 else None)


@dataclass
class _Pass:
    """The records of one pass over one eval set."""

    latest_version: int
    """The newest version that had been published when the pass was submitted."""
    sizes: Counter[str] = field(default_factory=Counter)
    """The number of tasks in each batch."""
    outcomes: dict[tuple[str, str], Outcome] = field(default_factory=dict)
    """The outcomes, by batch and task id. They are dropped once no record can change `result`."""
    result: Evaluation | None = None
    """The scores, until another record changes them."""
    is_final: bool = False


class EvalScores:
    """The evals of a run. Give `add` every record, in order. An eval is scored again only once it has changed."""

    def __init__(self, pass_reward: float = 1.0) -> None:
        self.position = 0
        """The position of the last record that was added."""
        self._pass_reward = pass_reward
        self._passes: dict[tuple[str, int | None], _Pass] = {}
        self._steps = {0: 0}
        """The step of each version."""
        self._current = [0]
        """The versions that are not abandoned, in order."""
        self._abandoned: set[int] = set()

    def add(self, record: Record) -> None:
        self.position = record.position
        if isinstance(record, Submitted) and record.kind == "eval":
            if (key := eval_key(record.batch)) not in self._passes:
                self._finalize(key[0])
                self._passes[key] = _Pass(self._current[-1])
            self._changing(record.batch).sizes[record.batch] = record.size
        elif isinstance(record, Outcome) and record.kind == "eval":
            self._changing(record.batch).outcomes[record.batch, record.task_id] = record
        elif isinstance(record, Retried):
            self._changing(record.batch).outcomes.pop((record.batch, record.task_id), None)
        elif isinstance(record, Published):
            self._abandon_after(record.step)
            self._steps[record.version] = record.step
            self._current.append(record.version)
        elif isinstance(record, Rewound):
            self._abandon_after(record.step)
            for change in record.batches:
                if change.withdrawn:
                    self._withdraw(change.batch)

    def _changing(self, batch_id: str) -> _Pass:
        """Return the pass that has a batch, with its scores cleared. If there is none, it is one that is not kept."""
        found = self._passes.get(eval_key(batch_id))
        if not found or found.is_final:
            return _Pass(0)
        found.result = None
        return found

    def _finalize(self, name: str) -> None:
        """Drop the outcomes of a set's finished passes as its next one begins, so that memory levels off."""
        for (other, version), found in self._passes.items():
            if other == name and version is not None and not found.is_final:
                result = self._result(name, version, found)
                if not result.pending and "dead" not in result.failed:  # A dead task may yet be retried.
                    found.outcomes, found.is_final = {}, True

    def _abandon_after(self, step: int) -> None:
        while self._steps[self._current[-1]] > step:
            self._abandoned.add(self._current.pop())

    def _withdraw(self, batch_id: str) -> None:
        if (found := self._passes.get(key := eval_key(batch_id))) and batch_id in found.sizes:
            del found.sizes[batch_id]
            found.outcomes = {task: outcome for task, outcome in found.outcomes.items() if task[0] != batch_id}
            found.result = None
            if found.is_final or not found.sizes:
                del self._passes[key]

    def evaluations(self) -> list[Evaluation]:
        """Return the evals, oldest first, without those that a rewind has withdrawn or a later one has replaced."""
        listed, later = [], set[tuple[str, int | None]]()
        for (name, version), found in reversed(self._passes.items()):
            evaluation = self._result(name, version, found)
            if not (evaluation.abandoned and (name, evaluation.step) in later):
                listed.append(evaluation)
            later.add((name, evaluation.step))
        return listed[::-1]

    def _result(self, name: str, version: int | None, found: _Pass) -> Evaluation:
        result = found.result or _evaluation(
            name, version, found.sizes.total(), list(found.outcomes.values()), self._pass_reward
        )
        first = version if version is not None else result.versions[0] if result.versions else found.latest_version
        if not found.result:
            last = result.versions[1] if result.versions else first
            result = replace(result, step=self._steps.get(first), last_step=self._steps.get(last))
        if first in self._abandoned and not result.abandoned:
            result = replace(result, abandoned=True)
        found.result = result
        return result


async def evaluations(history: History, pass_reward: float = 1.0) -> list[Evaluation]:
    """Return every eval of the run so far, oldest first. An eval batch that a script submitted counts as one eval."""
    scores = EvalScores(pass_reward)
    async for records in history.replay():
        for record in records:
            scores.add(record)
    return scores.evaluations()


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
