"""Collates experiences into arrays. Entry [i, t] of a per-token array is about token [i, t]: nothing is shifted."""

import logging
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rollstream.client.media_inputs import MediaInputs, media_inputs
from rollstream.errors import InputError
from rollstream.wire import Experience, Group, Sampling
from rollstream.wire.experience import (
    CONSTRAINED,
    TEACHER_LOGPROBS,
    TEACHER_TOP_IDS,
    TEACHER_TOP_LOGPROBS,
    TOP_IDS,
    TOP_LOGPROBS,
)
from rollstream.wire.task import DISTRIBUTION_SETTINGS

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

Arrays = dict[str, NDArray[Any]]

ON_POLICY = "on_policy"
"""The name of the mask of tokens whose logprobs the trainer's own forward pass must give."""

_PER_TOKEN = {"action_mask": np.bool_, "logprobs": np.float32, "advantages": np.float32, CONSTRAINED: np.bool_}
MEDIA = "media"
_RAGGED = (TOP_IDS, TOP_LOGPROBS, TEACHER_LOGPROBS, TEACHER_TOP_IDS, TEACHER_TOP_LOGPROBS)
"""The arrays that a batch has even if some experiences lack them or have a smaller k, since each task may choose."""


class Collated(dict[str, Any]):
    """A batch. Without images it lists only arrays, which a loop over its items may rely on, yet gives `media` too."""

    def __missing__(self, name: str) -> MediaInputs:
        if name != MEDIA:
            raise KeyError(name)
        return MediaInputs()


def collate(
    groups: Iterable[Group | Experience],
    pad_id: int = 0,
    device: "torch.device | str | None" = None,
    *,
    packed: bool = False,
    version: int | None = None,
    processor: Any = None,
) -> dict[str, Any]:
    """Return the batch that `Step.to_torch` gives, for groups of any steps, such as those drawn from a replay buffer.

    Args:
        groups: The groups, or single experiences. Each experience is a row, in order, and keeps its advantage.
        pad_id: The token id to pad `input_ids` with, on the right.
        device: The device to put the tensors on. By default, the CPU.
        packed: Whether to join the experiences into one row with no padding, instead of a row for each.
        version: The `Publication.version` of the weights that the trainer has now, whose tokens `on_policy` marks. By
            default it marks none, since groups alone do not say how far the trainer has come.
        processor: As for `Step.to_numpy`.

    Raises:
        InputError: An item is neither a group nor an experience, or as for `Step.to_numpy`.
    """
    experiences: list[Experience] = []
    for item in groups:
        if not isinstance(item, Group | Experience):
            raise InputError(f"collate takes rs.Group or rs.Experience objects, not {type(item).__name__}")
        experiences += item.experiences if isinstance(item, Group) else [item]
    return to_tensors(to_arrays(experiences, pad_id, packed, version, processor), device)


def to_arrays(
    experiences: Sequence[Experience], pad_id: int, packed: bool, version: int | None, processor: Any
) -> Collated:
    """Collate experiences, padded or packed, with the inputs for their images."""
    batch = Collated(pack(experiences, version) if packed else pad(experiences, pad_id, version))
    if any(experience.media for experience in experiences):
        if MEDIA in batch:
            raise InputError(f"the experiences have both images and an array called {MEDIA!r}: rename the array")
        batch[MEDIA] = media_inputs(experiences, None if packed else pad_id, processor)
    return batch


def to_tensors(batch: dict[str, Any], device: "torch.device | str | None") -> Collated:
    import torch

    return Collated(
        (name, (value if isinstance(value, MediaInputs) else torch.from_numpy(value)).to(device))
        for name, value in batch.items()
    )


def length_of(experience: Experience) -> int:
    """Return the number of tokens in an experience, prompt included."""
    return experience.prompt_length + len(experience.response_ids)


def pad(experiences: Sequence[Experience], pad_id: int = 0, version: int | None = None) -> Arrays:
    """Collate experiences into one row each, padded on the right. `version` is that of the trainer's weights."""
    lengths = np.array([length_of(experience) for experience in experiences], np.int64)
    width = int(lengths.max(initial=0))
    starts = [(row, 0) for row in range(len(experiences))]
    arrays = _fill(experiences, (len(experiences), width), starts, pad_id, version)
    return arrays | {"attention_mask": (np.arange(width) < lengths[:, None]).astype(np.int64)}


def pack(experiences: Sequence[Experience], version: int | None = None) -> Arrays:
    """Collate experiences into a single row with no padding.

    `position_ids` start again at each experience, and `cu_seqlens` has the boundaries between them.
    """
    lengths = [length_of(experience) for experience in experiences]
    boundaries = np.cumsum([0, *lengths], dtype=np.int32)
    arrays = _fill(experiences, (1, int(boundaries[-1])), [(0, int(start)) for start in boundaries[:-1]], 0, version)
    positions = np.arange(boundaries[-1], dtype=np.int64) - np.repeat(boundaries[:-1], lengths)
    return arrays | {"position_ids": positions[None], "cu_seqlens": boundaries}


def _fill(
    experiences: Sequence[Experience],
    shape: tuple[int, int],
    starts: Sequence[tuple[int, int]],
    pad_id: int,
    version: int | None,
) -> Arrays:
    """Build the arrays that `pad` and `pack` share, with each experience at its (row, column) in `starts`.

    A missing reward or advantage is NaN, never 0.
    """
    arrays: Arrays = {name: np.zeros(shape, dtype) for name, dtype in _PER_TOKEN.items()}
    arrays |= {"input_ids": np.full(shape, pad_id, np.int64), "versions": np.full(shape, -1, np.int64)}
    extra, on_policy = _allocate_extra(experiences, shape), np.zeros(shape, np.bool_)
    inputs = _allocate_inputs(experiences, shape)
    for experience, (row, first) in zip(experiences, starts, strict=True):
        response = row, slice(first + experience.prompt_length, first + length_of(experience))
        advantage, mask = experience.advantage, experience.action_mask
        arrays["input_ids"][row, first : first + length_of(experience)] = experience.tokens
        arrays["action_mask"][response] = mask
        arrays["logprobs"][response] = experience.logprobs
        arrays["advantages"][response][mask] = np.nan if advantage is None else advantage
        arrays["versions"][response] = experience.versions
        if CONSTRAINED in experience.arrays:
            arrays[CONSTRAINED][response] = experience.arrays[CONSTRAINED]
        if version is not None and not _is_reshaped(experience.sampling):
            on_policy[response] = mask & (arrays["versions"][response] == version) & ~arrays[CONSTRAINED][response]
        for name, array in extra.items():
            _place(array[response], experience.arrays.get(name), mask)
        for name, array in inputs.items():
            array[row, first : first + length_of(experience) - 1] = experience.input_arrays[name]
    arrays["rewards"] = np.array([np.nan if e.reward is None else e.reward for e in experiences], np.float32)
    settings = {
        name: np.array([getattr(e.sampling, name) for e in experiences], np.float32) for name in DISTRIBUTION_SETTINGS
    }
    # A workflow's own array of one of these names was delivered before ours existed, and still is.
    return {ON_POLICY: on_policy} | settings | extra | inputs | arrays


def _place(target: NDArray[Any], given: NDArray[Any] | None, mask: NDArray[np.bool_]) -> None:
    """Copy an experience's array into its part of the batch. A logprob that it lacks for an action token is NaN."""
    if (given is None or given.shape != target.shape) and target.dtype.kind == "f":
        target[mask] = np.nan
    if given is not None:
        target[tuple(map(slice, given.shape))] = given


def _is_reshaped(sampling: Sampling) -> bool:
    """Return whether logprobs under these settings need more than a temperature to be reproduced."""
    truncated = sampling.top_p < 1 or sampling.top_k > 0 or sampling.min_p > 0
    return sampling.repetition_penalty != 1 or (truncated and sampling.temperature > 0)


def _allocate_extra(experiences: Sequence[Experience], shape: tuple[int, int]) -> Arrays:
    """Allocate zeros for each entry of `Experience.arrays` that is ours, or that all have in one shape per token."""
    allocated: Arrays = {}
    for name in dict.fromkeys(name for e in experiences for name in e.arrays if name != CONSTRAINED):
        given = [e.arrays[name] for e in experiences if name in e.arrays]
        shapes = {array.shape[1:] for array in given}
        if (len(given) == len(experiences) and len(shapes) == 1) or (name in _RAGGED and _differ_in_k_only(shapes)):
            allocated[name] = np.zeros(shape + max(shapes), given[0].dtype)
        else:
            _warn_once(f"the batch leaves out the array {name!r}: not all its experiences have it in the same shape")
    return allocated


def _differ_in_k_only(shapes: set[tuple[int, ...]]) -> bool:
    return {len(shape) for shape in shapes} in ({0}, {1})


@lru_cache(256)
def _warn_once(text: str) -> None:
    log.warning("%s", text)


def _allocate_inputs(experiences: Sequence[Experience], shape: tuple[int, int]) -> Arrays:
    """Allocate zeros for each entry of `Experience.input_arrays`. All must have it: no value can stand for a route."""
    allocated: Arrays = {}
    for name, one in {name: array for e in experiences for name, array in e.input_arrays.items()}.items():
        given = [e.input_arrays[name] for e in experiences if name in e.input_arrays]
        if len(given) < len(experiences):
            raise InputError(f"only {len(given)} of a batch's {len(experiences)} experiences have {name!r}")
        if any(array.shape[1:] != one.shape[1:] for array in given):
            raise InputError(f"the experiences of a batch have {name!r} in different shapes, as of different models")
        allocated[name] = np.zeros(shape + one.shape[1:], np.result_type(*{array.dtype for array in given}))
    return allocated


def split(lengths_by_rank: Sequence[Sequence[int]], rank: int, max_tokens: int, packed: bool) -> list[list[int]]:
    """Split a rank's sequences into micro-batches of at most `max_tokens`, each a list of indexes.

    Every rank gets as many micro-batches as the rank that needs the most, so some may be empty.
    """
    longest = max((length for lengths in lengths_by_rank for length in lengths), default=0)
    if longest > max_tokens:
        raise InputError(f"a sequence of this step has {longest} tokens, over the micro-batch budget of {max_tokens}")
    plans = [_first_fit(lengths, max_tokens, packed) for lengths in lengths_by_rank]
    parts = plans[rank]
    for _ in range(max(map(len, plans)) - len(parts)):
        largest = max(parts, key=len, default=[])
        half = (len(largest) + 1) // 2
        parts.append(largest[half:])
        del largest[half:]
    return parts


def _first_fit(lengths: Sequence[int], max_tokens: int, packed: bool) -> list[list[int]]:
    """Pack sequences into micro-batches, longest first, so that a padded one is as wide as its first row."""
    parts: list[list[int]] = []
    tokens_left: list[int] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        for number, part in enumerate(parts):
            if (cost := lengths[index if packed else part[0]]) <= tokens_left[number]:
                part.append(index)
                tokens_left[number] -= cost
                break
        else:
            parts.append([index])
            tokens_left.append(max_tokens - lengths[index])
    return parts
