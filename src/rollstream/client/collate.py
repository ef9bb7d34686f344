"""Experiences as rectangular arrays. Entry [i, t] of every per-token array is about token [i, t]."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollstream.wire import Experience

Arrays = dict[str, NDArray[Any]]


def pad(experiences: Sequence[Experience], pad_id: int = 0) -> Arrays:
    """A row for each experience, padded on the right. A missing reward or advantage is NaN, never 0."""
    lengths = [experience.prompt_length + len(experience.response_ids) for experience in experiences]
    shape = (len(experiences), max(lengths, default=0))
    arrays: Arrays = {
        "input_ids": np.full(shape, pad_id, np.int64),
        "attention_mask": np.zeros(shape, np.int64),
        "action_mask": np.zeros(shape, np.bool_),
        "logprobs": np.zeros(shape, np.float32),
        "advantages": np.zeros(shape, np.float32),
        "versions": np.full(shape, -1, np.int64),
    }
    for row, (experience, end) in enumerate(zip(experiences, lengths, strict=True)):
        start, advantage = experience.prompt_length, experience.advantage
        arrays["input_ids"][row, :end] = experience.tokens
        arrays["attention_mask"][row, :end] = 1
        arrays["action_mask"][row, start:end] = experience.action_mask
        arrays["logprobs"][row, start:end] = experience.logprobs
        arrays["advantages"][row, start:end][experience.action_mask] = np.nan if advantage is None else advantage
        arrays["versions"][row, start:end] = experience.versions
    arrays["rewards"] = np.array([np.nan if e.reward is None else e.reward for e in experiences], np.float32)
    return arrays
