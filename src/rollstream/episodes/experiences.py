"""Recorded turns as experiences. Every sampled token is trained on in exactly one of them."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from rollstream.episodes.recorder import Turn
from rollstream.errors import PermanentError
from rollstream.wire import Experience, Sampling

Reward = float | Sequence[float] | None


def experiences(
    turns: Sequence[Turn],
    reward: Reward = None,
    per_turn: bool = False,
    metrics: Mapping[str, float] = {},
    info: Mapping[str, Any] = {},
) -> list[Experience]:
    """As few as will hold the turns, or one for each. A list of rewards has one for each turn."""
    if not turns:
        raise PermanentError("there is no experience yet: the model has not replied")
    rewards: list[Any]
    if isinstance(reward, Iterable) and not isinstance(reward, str | Mapping):
        runs, rewards = [[turn] for turn in turns], list(reward)
        if len(rewards) != len(runs):
            raise PermanentError(f"there are {len(rewards)} rewards for {len(runs)} turns")
    else:
        runs = [[turn] for turn in turns] if per_turn else _runs(turns)
        rewards = [reward] * len(runs)
    made = [_experience(run, one, info) for run, one in zip(runs, rewards, strict=True)]
    if metrics:
        made[-1].metrics = {name: float(value) for name, value in metrics.items()}
    if reward is None:
        for experience in made[:-1]:
            experience.info["reward_from"] = "last"
    return made


def _runs(turns: Sequence[Turn]) -> list[list[Turn]]:
    """Stretches of turns that each follow on from the one before, in the order that they ended."""
    by_last: dict[Turn, list[Turn]] = {}
    for turn in turns:
        parent = turn.parent
        # An experience names one distribution for all its logprobs.
        follows = parent and _distribution(parent.sampling) == _distribution(turn.sampling)
        run = by_last[turn] = by_last.pop(parent, []) if parent and follows else []
        run.append(turn)
    return list(by_last.values())


def _distribution(sampling: Sampling) -> tuple[float, ...]:
    return sampling.temperature, sampling.top_p, sampling.top_k


def _experience(run: list[Turn], reward: Any, info: Mapping[str, Any]) -> Experience:
    if reward is not None and type(reward) is not float and not isinstance(reward, Real | np.bool_):
        raise PermanentError(f"a reward is a number, not {reward!r:.80}")
    first, last = run[0], run[-1]
    ids, logprobs, mask, spans = first.completion.ids, first.completion.logprobs, None, list(first.completion.spans)
    if len(run) > 1:
        pieces = [ids for turn in run for ids in (turn.bridge_ids, turn.completion.ids)][1:]
        ids, spans, end = np.concatenate(pieces), [], -len(first.bridge_ids)
        logprobs, mask = np.zeros(len(ids), np.float32), np.zeros(len(ids), np.bool_)
        for turn in run:
            start = end + len(turn.bridge_ids)
            end = start + len(turn.completion.ids)
            logprobs[start:end], mask[start:end] = turn.completion.logprobs, True
            spans += [(start + begin, start + stop, version) for begin, stop, version in turn.completion.spans]
    return Experience(
        prompt_ids=np.concatenate(first.pieces()[:-1]) if first.parent else first.bridge_ids,
        response_ids=ids,
        logprobs=logprobs,
        mask=mask,
        spans=spans,
        reward=None if reward is None else float(reward),
        sampling=last.sampling,
        finish_reason="length" if last.overflow else last.completion.finish_reason,
        response=last.text,
        messages=last.messages,
        info=dict(info),
    )
