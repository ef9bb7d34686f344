"""Advantages: how much better each sample did than the others of its group.

A sample's reward is the mean over its turns, and all its turns get its advantage. With `per_turn`, each turn is
compared with the same turn of the other samples instead.
"""

import math
from collections.abc import Callable

from rollstream.errors import PermanentError
from rollstream.monitoring.reduce import by_sample, reward_of
from rollstream.wire import Group

_EPSILON = 1e-6


def grpo(group: Group, *, per_turn: bool = False) -> Group:
    """Set each advantage to (reward - mean) / (sample standard deviation + 1e-6)."""
    return _assign(group, per_turn, lambda diffs: 1 / (math.hypot(*diffs) / math.sqrt(len(diffs) - 1) + _EPSILON))


def dr_grpo(group: Group, *, per_turn: bool = False) -> Group:
    """Set each advantage to reward - mean."""
    return _assign(group, per_turn, lambda diffs: 1)


def rloo(group: Group, *, per_turn: bool = False) -> Group:
    """Set each advantage to the reward minus the mean of the other samples' rewards."""
    return _assign(group, per_turn, lambda diffs: len(diffs) / (len(diffs) - 1))


def _assign(group: Group, per_turn: bool, scale: Callable[[list[float]], float]) -> Group:
    """Set each advantage to reward - mean, times a factor that `scale` computes from all those differences."""
    samples = by_sample(group)
    comparisons = [samples]
    if per_turn:
        numbers = {experience.turn for experience in group.experiences}
        comparisons = [[[turn] for turn in group.experiences if turn.turn == number] for number in numbers]
    for compared in comparisons:
        scored = [(turns, reward) for turns in compared if (reward := reward_of(turns)) is not None]
        rewards = [reward for _, reward in scored]
        if not math.isfinite(total := sum(rewards)):
            raise PermanentError(f"the rewards {rewards!r:.200} are not all finite; `invalid_reward` drops such groups")
        # With nothing to compare with, the advantage is the reward itself if the task has n=1, and otherwise 0.
        mean = total / len(rewards) if len(rewards) > 1 or (rewards and group.task.n > 1) else 0.0
        factor = scale([reward - mean for reward in rewards]) if len(rewards) > 1 else 1
        for turns, reward in scored:
            for turn in turns:
                turn.advantage = (reward - mean) * factor
    return group
