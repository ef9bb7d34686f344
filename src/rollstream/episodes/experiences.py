"""Builds experiences from recorded turns. Every sampled token is trained on in exactly one experience."""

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
    """Return the fewest experiences that cover the turns, or one for each turn if `per_turn` is set.

    A list of rewards has one reward for each turn, and implies `per_turn`. `metrics` go on the last experience.
    """
    if not turns:
        raise PermanentError("there is no experience yet: the model has not replied")
    rewards: list[Any]
    if isinstance(reward, Iterable) and not isinstance(reward, str | Mapping):
        chains, rewards = [[turn] for turn in turns], list(reward)
        if len(rewards) != len(chains):
            raise PermanentError(f"there are {len(rewards)} rewards for {len(chains)} turns")
    else:
        chains = [[turn] for turn in turns] if per_turn else _chains(turns)
        rewards = [reward] * len(chains)
    built = [_experience(chain, chain_reward, info) for chain, chain_reward in zip(chains, rewards, strict=True)]
    built[-1].metrics = _parsing_metrics(turns) | {name: float(value) for name, value in metrics.items()}
    if reward is None:
        for experience in built[:-1]:
            experience.info["reward_from"] = "last"
    return built


def _parsing_metrics(turns: Sequence[Turn]) -> dict[str, float]:
    """Count an episode's malformed calls if it had tools, and its unclosed thoughts if it had thoughts."""
    metrics: dict[str, float] = {}
    for turn in turns:
        if turn.tools:
            metrics["malformed_tool_calls"] = metrics.get("malformed_tool_calls", 0.0) + turn.parsed.malformed_calls
        if (closed := turn.parsed.thought_closed) is not None:
            metrics["unclosed_thoughts"] = metrics.get("unclosed_thoughts", 0.0) + (not closed)
    return metrics


def _chains(turns: Sequence[Turn]) -> list[list[Turn]]:
    """Split turns into chains in which each turn extends the one before. Chains are in the order that they ended."""
    by_last: dict[Turn, list[Turn]] = {}
    for turn in turns:
        parent = turn.parent
        # An experience records one set of sampling settings for all its logprobs, so a change starts a new chain.
        follows = parent and _distribution(parent.sampling) == _distribution(turn.sampling)
        chain = by_last[turn] = by_last.pop(parent, []) if parent and follows else []
        chain.append(turn)
    return list(by_last.values())


def _distribution(sampling: Sampling) -> tuple[float, ...]:
    return sampling.temperature, sampling.top_p, sampling.top_k, sampling.min_p, sampling.repetition_penalty


def _experience(chain: list[Turn], reward: Any, info: Mapping[str, Any]) -> Experience:
    """Join a chain of turns into one experience, in which the ids between the replies are masked."""
    if reward is not None and type(reward) is not float and not isinstance(reward, Real | np.bool_):
        raise PermanentError(f"a reward is a number, not {reward!r:.80}")
    first, last = chain[0], chain[-1]
    ids, logprobs, mask, spans = first.completion.ids, first.completion.logprobs, None, list(first.completion.spans)
    arrays = dict(first.completion.arrays)
    if len(chain) > 1:
        pieces = [ids for turn in chain for ids in (turn.bridge_ids, turn.completion.ids)][1:]
        ids, spans, end = np.concatenate(pieces), [], -len(first.bridge_ids)
        logprobs, mask = np.zeros(len(ids), np.float32), np.zeros(len(ids), np.bool_)
        named = {name: array for turn in chain for name, array in turn.completion.arrays.items()}
        arrays = {name: np.zeros((len(ids), *array.shape[1:]), array.dtype) for name, array in named.items()}
        for turn in chain:
            start = end + len(turn.bridge_ids)
            end = start + len(turn.completion.ids)
            logprobs[start:end], mask[start:end] = turn.completion.logprobs, True
            for name, array in turn.completion.arrays.items():
                arrays[name][start:end] = array
            spans += [(start + begin, start + stop, version) for begin, stop, version in turn.completion.spans]
    return Experience(
        prompt_ids=np.concatenate(first.pieces()[:-1]) if first.parent else first.bridge_ids,
        response_ids=ids,
        logprobs=logprobs,
        mask=mask,
        spans=spans,
        arrays=arrays,
        reward=None if reward is None else float(reward),
        sampling=last.sampling,
        finish_reason="length" if last.overflow else last.completion.finish_reason,
        response=last.text,
        reasoning=last.parsed.reasoning,
        parsed_content=None if last.parsed.content == last.text else last.parsed.content,
        messages=last.messages,
        info=dict(info),
    )
