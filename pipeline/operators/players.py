"""Splits a group into the episodes whose rewards are compared: its samples, or the players within them."""

import logging
from collections.abc import Hashable, Sequence
from functools import cache
from itertools import pairwise

import numpy as np

from rollstream.errors import PermanentError
from rollstream.monitoring.reduce import by_sample
from rollstream.wire import Experience, Group
from rollstream.wire.experience import peek_messages

log = logging.getLogger(__name__)

RAW_REWARD = "raw_reward"
"""The metric in which `shape` keeps the reward that it has changed."""

Episode = list[Experience]
"""The experiences that share one reward and one advantage."""


def comparisons(group: Group, *, per_role: bool = False, per_turn: bool = False) -> list[list[Episode]]:
    """Return the sets of episodes that are each compared among themselves."""
    found = _by_role(group) if per_role else [by_sample(group) if per_turn else _episodes(group)]
    if not per_turn:
        return found
    by_turn: dict[tuple[int, int], list[Episode]] = {}
    for index, episodes in enumerate(found):
        for episode in episodes:
            for number, turn in enumerate(episode):
                by_turn.setdefault((index, number if per_role else turn.turn), []).append([turn])
    return list(by_turn.values())


def _by_role(group: Group) -> list[list[Episode]]:
    roles: dict[Hashable, dict[int, Episode]] = {}
    for experience in group.experiences:
        if (role := _role(experience)) is None:
            raise PermanentError(
                f"`per_role` needs a name or a number in each experience's info['role'], and turn {experience.turn} of "
                f"sample {experience.sample} has none: return chat.experiences(reward, info={{'role': NAME}})"
            )
        roles.setdefault(role, {}).setdefault(experience.sample, []).append(experience)
    return [list(samples.values()) for samples in roles.values()]


def _episodes(group: Group) -> list[Episode]:
    """Return the samples, or their players if a mean over those would cancel the rewards and leave no signal."""
    samples = by_sample(group)
    if len(samples) == len(group.experiences):
        return samples
    rewards = [[reward for turn in turns if (reward := _raw_reward(turn)) is not None] for turns in samples]
    if not all(rewards) or all(min(some) == max(some) for some in rewards):
        return samples
    is_tied = bool(np.ptp([sum(some) / len(some) for some in rewards]) < 1e-9)
    has_losers = any(min(some) < 0 < max(some) for some in rewards)
    players = [_players(turns) for turns in samples]
    if all(len(some) == 1 for some in players):
        if is_tied and has_losers:
            _warn_once("a sample's turns have rewards that cancel, so their advantages are 0")
        return samples
    has_roles = all(_role(experience) is not None for experience in group.experiences)
    # A player whose episode is several sequences has no more weight than the others.
    means = [sum(_raw_reward(player[0]) or 0 for player in some) / len(some) for some in players]
    if (is_tied or np.ptp(means) < 1e-9) and (has_losers or has_roles):
        return [player for some in players for player in some]
    if is_tied or has_losers:
        _warn_once("a sample's conversations have different rewards, and all get the advantage of their mean")
    return samples


def _players(turns: Episode) -> list[Episode]:
    """Split a sample by role. Without roles, separate conversations that have different rewards are its players."""
    keys: Sequence[Hashable] = [_role(turn) for turn in turns]
    if None in keys:
        keys = [_raw_reward(turn) for turn in turns]
        if None in keys or any(_raw_reward(a) != _raw_reward(b) and _continues(b, a) for a, b in pairwise(turns)):
            return [turns]  # These are the turns of one conversation, each with its own reward.
    players: dict[Hashable, Episode] = {}
    for key, turn in zip(keys, turns, strict=True):
        players.setdefault(key, []).append(turn)
    return list(players.values())


def _continues(later: Experience, earlier: Experience) -> bool:
    """Return whether one experience goes on from another's reply. A template may have dropped that reply's thought."""
    before, after, tokens = peek_messages(earlier), peek_messages(later), earlier.tokens
    if before and len(after) > len(before) and after[: len(before)] == before:
        return True
    return np.array_equal(later.prompt_ids[: len(tokens)], tokens)


def _role(experience: Experience) -> Hashable | None:
    role = experience.info.get("role")
    return role if isinstance(role, str | int) else None


def _raw_reward(experience: Experience) -> float | None:
    return experience.metrics.get(RAW_REWARD, experience.reward)


@cache
def _warn_once(what: str) -> None:
    log.warning("%s. If they are opponents, give each an info['role'] and the advantage `per_role: true`", what)
