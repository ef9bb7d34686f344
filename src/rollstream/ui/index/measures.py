"""The numbers that each outcome adds to the charts, and how those of several outcomes are combined."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

from rollstream.wire.journal import DROPPED, Outcome

Measure = Sequence[float]
"""A value, and its weight in a mean."""

METRIC = "metrics/"
"""The prefix of the names of a group's own metrics, which keeps them apart from the names in this module."""
TOKENS = "tokens:sum"


def reward_after_operators(outcome: Outcome) -> float | None:
    """Return a delivered group's mean reward after the operators, or None if they did not change it."""
    summary = outcome.summary
    if summary.reward_after_operators is None and outcome.offset and "raw_reward" in summary.metrics:
        # Release 0.1 did not record this reward, but the metrics of `shape` add up to it.
        return summary.metrics["raw_reward"] + change if (change := summary.metrics.get("shaping")) else None
    return summary.reward_after_operators


def measures_of(outcome: Outcome) -> dict[str, Measure]:
    """Return an outcome's measures by name. Metrics are of delivered groups only, as in `step.metrics`."""
    summary, rewards = outcome.summary, outcome.summary.rewards
    found: dict[str, Measure] = {TOKENS: (summary.tokens, 1)}
    if outcome.kind == "eval":
        return found | ({"eval_reward": (fmean(rewards), 1)} if rewards else {})
    found |= {name: (int(outcome.outcome == name), 1) for name in DROPPED}
    delivered = outcome.outcome == "delivered"
    if summary.samples:
        found["length" if delivered else "dropped_length"] = summary.tokens / summary.samples, 1
    if rewards:
        found["reward_with_dropped"] = fmean(rewards), 1
    if not delivered:
        return found
    found["groups:sum"] = 1, 1
    if rewards:
        after = reward_after_operators(outcome)
        found["reward"] = reward = found["reward_with_dropped"]
        found["reward_after_operators"] = reward if after is None else (after, 1)
        found["reward:min"], found["reward:max"] = (min(rewards), 1), (max(rewards), 1)
        found["zero_variance_groups"] = int(min(rewards) == max(rewards)), 1
    if summary.logprob is not None and summary.tokens:
        found["logprob"] = summary.logprob, summary.tokens
    shown = ("reward", "response_tokens")
    return found | {METRIC + name: (value, 1) for name, value in summary.metrics.items() if name not in shown}


def combine(name: str, parts: Iterable[Measure]) -> Measure:
    """Combine one or more measures as the name's suffix says, which is by their weighted mean if it has none."""
    first, *others = parts
    for other in others:
        first = _combined(name, first, other)
    return first


def _combined(name: str, earlier: Measure, later: Measure) -> Measure:
    (left, left_weight), (right, right_weight) = earlier, later
    if ":" in name:
        if name.endswith(":sum"):
            return left + right, 1
        if name.endswith((":min", ":max")):
            return (min if name.endswith(":min") else max)(left, right), 1
        if name.endswith(":last"):
            return later
    weight = left_weight + right_weight
    return left + (right - left) * right_weight / weight, weight


class MeasureTotals:
    """Measures that are combined as they come, by task set and name. Tasks of no set have the set `""`."""

    def __init__(self) -> None:
        self.by_set: dict[str, dict[str, Measure]] = {}

    def add(self, taskset: str, measures: Mapping[str, Measure]) -> None:
        totals = self.by_set.setdefault(taskset, {})
        for name, measure in measures.items():
            totals[name] = _combined(name, totals[name], measure) if name in totals else measure

    def merge(self, later: "MeasureTotals") -> None:
        for taskset, measures in later.by_set.items():
            self.add(taskset, measures)

    def get(self, name: str, taskset: str | None = None) -> float | None:
        """Return a measure's value for one task set, or for all of them."""
        sets = self.by_set.values() if taskset is None else [self.by_set.get(taskset, {})]
        parts = [totals[name] for totals in sets if name in totals]
        return combine(name, parts)[0] if parts else None
