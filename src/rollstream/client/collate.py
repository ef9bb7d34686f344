"""Experiences as arrays. Entry [i, t] of every per-token array is about token [i, t]: nothing is shifted."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollstream.errors import InputError
from rollstream.wire import Experience

Arrays = dict[str, NDArray[Any]]

_PER_TOKEN = {"action_mask": np.bool_, "logprobs": np.float32, "advantages": np.float32}


def length_of(experience: Experience) -> int:
    return experience.prompt_length + len(experience.response_ids)


def pad(experiences: Sequence[Experience], pad_id: int = 0) -> Arrays:
    """A row for each experience, padded on the right."""
    lengths = np.array([length_of(experience) for experience in experiences], np.int64)
    width = int(lengths.max(initial=0))
    arrays = _fill(experiences, (len(experiences), width), [(row, 0) for row in range(len(experiences))], pad_id)
    return arrays | {"attention_mask": (np.arange(width) < lengths[:, None]).astype(np.int64)}


def pack(experiences: Sequence[Experience]) -> Arrays:
    """One row with no padding. `position_ids` start again at each experience, and `cu_seqlens` has the borders."""
    lengths = [length_of(experience) for experience in experiences]
    borders = np.cumsum([0, *lengths], dtype=np.int32)
    arrays = _fill(experiences, (1, int(borders[-1])), [(0, int(start)) for start in borders[:-1]], 0)
    positions = np.arange(borders[-1], dtype=np.int64) - np.repeat(borders[:-1], lengths)
    return arrays | {"position_ids": positions[None], "cu_seqlens": borders}


def _fill(
    experiences: Sequence[Experience], shape: tuple[int, int], places: Sequence[tuple[int, int]], pad_id: int
) -> Arrays:
    """A missing reward or advantage is NaN, never 0."""
    arrays: Arrays = {name: np.zeros(shape, dtype) for name, dtype in _PER_TOKEN.items()}
    arrays |= {"input_ids": np.full(shape, pad_id, np.int64), "versions": np.full(shape, -1, np.int64)}
    further = _further(experiences, shape)
    for experience, (row, first) in zip(experiences, places, strict=True):
        response = row, slice(first + experience.prompt_length, first + length_of(experience))
        advantage, mask = experience.advantage, experience.action_mask
        arrays["input_ids"][row, first : first + length_of(experience)] = experience.tokens
        arrays["action_mask"][response] = mask
        arrays["logprobs"][response] = experience.logprobs
        arrays["advantages"][response][mask] = np.nan if advantage is None else advantage
        arrays["versions"][response] = experience.versions
        for name, array in further.items():
            array[response] = experience.arrays[name]
    arrays["rewards"] = np.array([np.nan if e.reward is None else e.reward for e in experiences], np.float32)
    return further | arrays


def _further(experiences: Sequence[Experience], shape: tuple[int, int]) -> Arrays:
    """Room for those of the experiences' own arrays that all of them have, in one shape."""
    return {
        name: np.zeros(shape + first.shape[1:], first.dtype)
        for name, first in (experiences[0].arrays if experiences else {}).items()
        if all(name in e.arrays and e.arrays[name].shape[1:] == first.shape[1:] for e in experiences)
    }


def split(lengths_by_rank: Sequence[Sequence[int]], rank: int, max_tokens: int, packed: bool) -> list[list[int]]:
    """This rank's sequences, by index, in as many parts as the rank that needs most. Some parts may be empty."""
    longest = max((length for lengths in lengths_by_rank for length in lengths), default=0)
    if longest > max_tokens:
        raise InputError(f"a sequence of this step has {longest} tokens, over the micro-batch budget of {max_tokens}")
    plans = [_first_fit(lengths, max_tokens, packed) for lengths in lengths_by_rank]
    parts = plans[rank]
    for _ in range(max(map(len, plans)) - len(parts)):
        fullest = max(parts, key=len, default=[])
        half = (len(fullest) + 1) // 2
        parts.append(fullest[half:])
        del fullest[half:]
    return parts


def _first_fit(lengths: Sequence[int], max_tokens: int, packed: bool) -> list[list[int]]:
    """Longest first, so a padded part is as wide as its first row."""
    parts: list[list[int]] = []
    room: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        for place, part in enumerate(parts):
            if (cost := lengths[index if packed else part[0]]) <= room[place]:
                part.append(index)
                room[place] -= cost
                break
        else:
            parts.append([index])
            room.append(max_tokens - lengths[index])
    return parts
