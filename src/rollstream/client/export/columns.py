"""Decides which columns an export has, from its format and from all the groups that it will hold."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstream.client.export.images import IMAGE_COLUMNS
from rollstream.errors import InputError
from rollstream.wire import Experience, Group
from rollstream.wire.experience import CONSTRAINED
from rollstream.wire.messages import images_in

_GROUP = ("batch_id", "task_id", "taskset", "step")
_KEYS = (*_GROUP, "sample", "turn")
TOKEN_FIELDS = ("tokens", "prompt_length", "logprobs", "action_mask", "versions", "constrained")
_TOKEN_COLUMNS = (*_KEYS, *TOKEN_FIELDS, "reward", "advantage", "finish_reason", "prompt", "response", "metrics")
_CHAT_COLUMNS = (*_KEYS, "messages", "reward", "finish_reason")
_PAIR_COLUMNS = (*_GROUP, "prompt", "chosen", "rejected", "chosen_reward", "rejected_reward")
_MISREAD_IN_PAIRS = ("messages", "completion", "label", "image", "images")
"""The columns from which TRL would take a file of pairs for another kind of data set."""


class ArrayType(NamedTuple):
    dtype: np.dtype[Any]
    rank: int


class ExportColumns:
    """The columns that rollstream itself writes. They are known once `add` has seen every group."""

    def __init__(self, *, chat: bool, pairs: bool) -> None:
        self.chats = ("prompt", "chosen", "rejected") if pairs else ("messages",) if chat else ()
        """The columns of messages. `prompt` is one only in a pair, and otherwise text."""
        self._fixed = (*(_PAIR_COLUMNS if pairs else _CHAT_COLUMNS if chat else _TOKEN_COLUMNS), "reference")
        self._misread = _MISREAD_IN_PAIRS if pairs else ()
        self.images: tuple[str, ...] = ()
        """The columns of images, if any group has one."""
        self.arrays: dict[str, ArrayType] = {}
        """The columns of the experiences' further arrays, which only rows of tokens have."""

    def add(self, group: Group) -> None:
        if any(one.media for one in group.experiences) or images_in(group.task.messages):
            self.images = tuple(IMAGE_COLUMNS[name] for name in self.chats or ["prompt"])
        for name, array in (pair for one in group.experiences if not self.chats for pair in self.arrays_of(one)):
            known = self.arrays.get(name, ArrayType(array.dtype, array.ndim))
            if known.rank != array.ndim:
                ranks = f"{array.ndim} axes in task {group.task_id!r}, and {known.rank} before"
                raise InputError(f"the array {name!r} has {ranks}, which one column cannot hold")
            self.arrays[name] = known._replace(dtype=np.promote_types(known.dtype, array.dtype))

    def arrays_of(self, experience: Experience) -> Iterator[tuple[str, NDArray[Any]]]:
        """Yield an experience's further arrays by their columns, which are prefixed where a name is taken."""
        taken = (*self._fixed, "images")
        for name, array in experience.arrays.items():
            if name != CONSTRAINED:
                yield f"array_{name}" if name in taken else name, array
        for name, array in experience.input_arrays.items():
            yield f"input_{name}" if name in taken or name in experience.arrays else name, array

    @property
    def names(self) -> tuple[str, ...]:
        return (*self._fixed, *self.images, *self.arrays)

    def source_name(self, name: str) -> str:
        """Return the column for one of the task files' own, with `source_` before a name that is taken."""
        is_taken = name in self.names or name in self._misread or (self.images and name == "image")
        return f"source_{name}" if is_taken else name
