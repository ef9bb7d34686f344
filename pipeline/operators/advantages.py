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
    """(reward - mean) / (sample standard deviation + 1e-6)."""
    return _assign(group, per_turn, lambda gaps: 1 / (math.hypot(*gaps) / math.sqrt(len(gaps) - 1) + _EPSILON))


def dr_grpo(group: Group, *, per_turn: bool = False) -> Group:
    """reward - mean."""
    return _assign(group, per_turn, lambda gaps: 1)


def rloo(group: Group, *, per_turn: bool = False) -> Group:
    """reward - the mean of the other samples' rewards."""
    return _assign(group, per_turn, lambda gaps: len(gaps) / (len(gaps) - 1))


def _assign(group: Group, per_turn: bool, scale: Callable[[list[float]], float]) -> Group:
    """Each estimator is the gap to the mean, times a factor that `scale` works out from all the gaps."""
    samples = by_sample(group)
    rounds = [samples]
    if per_turn:
        numbers = {experience.turn for experience in group.experiences}
        rounds = [[[turn] for turn in group.experiences if turn.turn == number] for number in numbers]
    for rivals in rounds:
        scored = [(turns, reward) for turns in rivals if (reward := reward_of(turns)) is not None]
        rewards = [reward for _, reward in scored]
        if not math.isfinite(total := sum(rewards)):
            raise PermanentError(f"the rewards {rewards!r:.200} are not all finite; `invalid_reward` drops such groups")
        # With nothing to compare with, a task's only sample keeps its reward; a sample or turn left alone gets 0.
        mean = total / len(rewards) if len(rewards) > 1 or (rewards and group.task.n > 1) else 0.0
        factor = scale([reward - mean for reward in rewards]) if len(rewards) > 1 else 1
        for turns, reward in scored:
            for turn in turns:
                turn.advantage = (reward - mean) * factor
    return group
