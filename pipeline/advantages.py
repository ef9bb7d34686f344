"""Advantages: how much better each sample did than the others of its group."""

import math

from rollstream.metrics.reduce import by_sample
from rollstream.wire import Group

_EPSILON = 1e-6


def grpo(group: Group) -> None:
    """(reward - mean) / (sample standard deviation + 1e-6), over samples. A lone sample keeps its reward."""
    samples = [(turns, [turn.reward for turn in turns if turn.reward is not None]) for turns in by_sample(group)]
    scored = [(turns, sum(rewards) / len(rewards)) for turns, rewards in samples if rewards]
    mean, deviation = 0.0, 1.0
    if len(scored) > 1:
        mean = sum(reward for _, reward in scored) / len(scored)
        deviation = math.sqrt(sum((reward - mean) ** 2 for _, reward in scored) / (len(scored) - 1))
    for turns, reward in scored:
        for turn in turns:
            turn.advantage = (reward - mean) / (deviation + _EPSILON)
