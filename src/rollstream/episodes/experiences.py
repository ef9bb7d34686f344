"""Builds experiences from recorded turns. Every sampled token is trained on in exactly one experience."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollstream.episodes.recorder import Turn
from rollstream.errors import PermanentError
from rollstream.wire import Experience, Ids
from rollstream.wire.messages import images_in
from rollstream.wire.sharing.messages import MOST_WITH_COPIES, isolate_messages
from rollstream.wire.task import DISTRIBUTION_SETTINGS

Reward = float | Sequence[float] | None

_chain_settings = attrgetter(*DISTRIBUTION_SETTINGS, "top_logprobs")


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
        chains = [[turn] for turn in turns] if per_turn or len(turns) == 1 else _chains(turns)
        rewards = [reward] * len(chains)
    prompts = _prompts([chain[0] for chain in chains]) if len(turns) > 1 or turns[0].parent else [turns[0].bridge_ids]
    if len(prompts) <= MOST_WITH_COPIES:
        prompts = [ids if ids.flags.writeable else ids.copy() for ids in prompts]
    built = [_experience(*parts, info) for parts in zip(prompts, chains, rewards, strict=True)]
    if turns[-1].completion.input_arrays:
        _add_input_arrays(built, [chain[-1] for chain in chains])
    if len(turns) > 1:
        isolate_messages(built)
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
        follows = parent and _chain_settings(parent.sampling) == _chain_settings(turn.sampling)
        chain = by_last[turn] = by_last.pop(parent, []) if parent and follows else []
        chain.append(turn)
    return list(by_last.values())


def _prompts(turns: list[Turn]) -> list[Ids]:
    """Return the ids before each turn's reply. Those that start a later turn's are read-only views of that one's."""
    after: dict[Turn, tuple[Ids, int]] = {}
    """A prompt that contains a turn's reply, and the position in it at which that reply ends."""
    prompts = []
    for turn in reversed(turns):
        ids = turn.bridge_ids
        if turn.parent:
            joined, start = after.get(turn.parent, (ids[:0], 0))
            if not start or not np.array_equal(joined[start : start + len(ids)], ids):
                joined, start = np.concatenate([*turn.parent.pieces(), ids]), 0
                joined.flags.writeable = False
                for earlier in turn.parent.path():
                    start += len(earlier.bridge_ids) + len(earlier.completion.ids)
                    after[earlier] = joined, start
            ids = joined[: start + len(ids)]
        prompts.append(ids)
    return prompts[::-1]


def _add_input_arrays(built: list[Experience], last_turns: list[Turn]) -> None:
    """Give each experience the rows of every turn up to its last. Those that start a later one's are views of these."""
    joined: dict[Turn, dict[str, NDArray[Any]]] = {}
    for experience, last in zip(built[::-1], last_turns[::-1], strict=True):
        if last not in joined:
            path, names = last.path(), last.completion.input_arrays
            whole = {name: np.concatenate([turn.completion.input_arrays[name] for turn in path]) for name in names}
            for array in whole.values():
                array.flags.writeable = False
            joined = dict.fromkeys(path, whole) | joined
        inputs = len(experience.prompt_ids) + len(experience.response_ids) - 1
        experience.input_arrays = {name: array[:inputs] for name, array in joined[last].items()}


def _experience(prompt: Ids, chain: list[Turn], reward: Any, info: Mapping[str, Any]) -> Experience:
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
        prompt_ids=prompt,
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
        media=images_in(last.messages),
    )
