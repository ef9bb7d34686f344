"""Advantages: how much better each sample did than the others of its group.

A sample's reward is the mean over its turns, and all its turns get its advantage. With `per_turn`, each turn is
compared with the same turn of the other samples instead. With `per_role`, each role of a sample has its own reward,
and is compared with the same role of the other samples.
"""

import math
from collections.abc import Callable

from rollstream.errors import PermanentError
from rollstream.monitoring.reduce import reward_of
from rollstream.pipeline.operators.players import Episode, comparisons
from rollstream.wire import Group

_EPSILON = 1e-6


def grpo(group: Group, *, per_turn: bool = False, per_role: bool = False) -> Group:
    """Set each advantage to (reward - mean) / (sample standard deviation + 1e-6)."""
    compared = comparisons(group, per_role=per_role, per_turn=per_turn)
    return _assign(group, compared, lambda diffs: 1 / (math.hypot(*diffs) / math.sqrt(len(diffs) - 1) + _EPSILON))


def dr_grpo(group: Group, *, per_turn: bool = False, per_role: bool = False) -> Group:
    """Set each advantage to reward - mean."""
    return _assign(group, comparisons(group, per_role=per_role, per_turn=per_turn), lambda diffs: 1)


def rloo(group: Group, *, per_turn: bool = False, per_role: bool = False) -> Group:
    """Set each advantage to the reward minus the mean of the other samples' rewards."""
    compared = comparisons(group, per_role=per_role, per_turn=per_turn)
    return _assign(group, compared, lambda diffs: len(diffs) / (len(diffs) - 1))


def _assign(group: Group, compared: list[list[Episode]], scale: Callable[[list[float]], float]) -> Group:
    """Set each advantage to reward - mean, times a factor that `scale` computes from all those differences."""
    for episodes in compared:
        scored = [(turns, reward) for turns in episodes if (reward := reward_of(turns)) is not None]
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
