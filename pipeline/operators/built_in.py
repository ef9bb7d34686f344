"""The built-in operators. Like a user's own, each takes a group and returns it, or None to filter it out."""

import math
import operator
from typing import Literal

import numpy as np

from rollstream.errors import PermanentError
from rollstream.monitoring.reduce import by_sample, reward_of
from rollstream.pipeline.operators.players import RAW_REWARD, comparisons
from rollstream.wire import Experience, Group

Drop = Literal["group", "samples"]

_ARITHMETIC = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv}


def zero_variance(group: Group, *, tolerance: float = 0, per_role: bool = False) -> Group | None:
    """Drop a group whose samples' rewards are all within `tolerance` of each other: it carries no signal.

    With `per_role`, that must hold within every role.
    """
    _finite_rewards(group)
    for episodes in comparisons(group, per_role=per_role):
        rewards = [reward for turns in episodes if (reward := reward_of(turns)) is not None]
        if rewards and max(rewards) - min(rewards) > tolerance:
            return group
    return None


def threshold(
    group: Group, *, at_least: float = -math.inf, at_most: float = math.inf, drop: Drop = "group"
) -> Group | None:
    """Drop a group whose mean reward is out of bounds or, with `drop: samples`, each sample whose reward is."""
    rewards = _finite_rewards(group)
    if drop == "group":
        return group if at_least <= sum(rewards) / len(rewards) <= at_most else None
    samples = zip(by_sample(group), rewards, strict=True)
    return _keep(group, [turns for turns, reward in samples if at_least <= reward <= at_most])


def invalid_reward(group: Group, *, drop: Drop = "group") -> Group | None:
    """Drop a group that has a missing, NaN or infinite reward or, with `drop: samples`, only those samples."""
    samples = by_sample(group)
    valid = [turns for turns in samples if _is_valid(reward_of(turns))]
    return _keep(group, valid) if drop == "samples" or len(valid) == len(samples) else None


def mask_truncated(group: Group) -> Group:
    """Mask every token of a truncated experience. Its reward still counts towards the group's baseline."""
    for experience in group.experiences:
        if experience.finish_reason == "length":
            experience.mask = np.zeros(len(experience.response_ids), np.bool_)
    return group


def shape(
    group: Group, *, key: str, weight: float = 1, how: Literal["add", "subtract", "multiply", "divide"] = "add"
) -> Group:
    """Combine each reward with `weight` times a number: a metric, a key of `info`, or `response_tokens`."""
    for experience in group.experiences:
        known = {"response_tokens": len(experience.response_ids)} | experience.info | experience.metrics
        if key not in known:
            raise PermanentError(f"sample {experience.sample} has no {key!r}, only {', '.join(sorted(known))}")
        if experience.reward is not None:
            experience.metrics.setdefault(RAW_REWARD, experience.reward)
            experience.reward = _ARITHMETIC[how](experience.reward, weight * float(known[key]))
            experience.metrics["shaping"] = experience.reward - experience.metrics[RAW_REWARD]
    return group


def pass_rate(group: Group, *, at_least: float = 1) -> Group:
    """Add the metrics `pass_rate`, `all_pass` and `none_pass`, from the rewards as they were before `shape`."""
    _finite_rewards(group)
    passes = []
    for turns in by_sample(group):
        rewards = [turn.metrics.get(RAW_REWARD, turn.reward) for turn in turns if turn.reward is not None]
        passes.append(sum(rewards) / len(rewards) >= at_least)
    rates = {
        "pass_rate": sum(passes) / len(passes),
        "all_pass": float(all(passes)),
        "none_pass": float(not any(passes)),
    }
    for experience in group.experiences:
        experience.metrics |= rates
    return group


def _is_valid(reward: float | None) -> bool:
    return reward is not None and math.isfinite(reward)


def _finite_rewards(group: Group) -> list[float]:
    """Return each sample's reward, and raise PermanentError if any is missing or not finite.

    A filter that took a missing reward for a low one would hide the fault.
    """
    rewards = [reward_of(turns) for turns in by_sample(group)]
    if not all(map(_is_valid, rewards)):
        raise PermanentError(f"the rewards {rewards!r:.200} are not all finite; `invalid_reward` drops such groups")
    return [reward for reward in rewards if reward is not None]


def _keep(group: Group, samples: list[list[Experience]]) -> Group | None:
    """Reduce the group to these samples. Returns None if there are none."""
    group.experiences = [turn for turns in samples for turn in turns]
    return group if samples else None
