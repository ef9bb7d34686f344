"""Experiences and groups. Their arrays' lengths are checked whenever one is built or decoded."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollstream.errors import InputError
from rollstream.wire.task import Kind, Message, Sampling, Task

Ids = NDArray[np.int32]
Floats = NDArray[np.float32]
Span = tuple[int, int, int]
"""(start, end, version): the response tokens from start up to end were sampled by that version of the weights."""

_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)
NO_IDS: Ids = np.empty(0, np.int32)


class Experience(msgspec.Struct, kw_only=True, omit_defaults=True, eq=False):
    """One trainable sequence. Per-token arrays cover the response: everything after the prompt."""

    prompt_ids: Ids = NO_IDS
    response_ids: Ids
    logprobs: Floats
    """Of the distribution that each token was sampled from (see `sampling`); 0 where it was not sampled."""
    mask: NDArray[np.bool_] | None = None
    """The stored form of `action_mask`: None where every token counts."""
    spans: list[Span] = []
    arrays: dict[str, NDArray[Any]] = {}
    """Further named arrays with a row for each response token, such as top-k or a teacher's logprobs."""
    reward: float | None = None
    advantage: float | None = None
    sample: int = 0
    turn: int = 0
    """Its place among the experiences of its sample."""
    seed: int = 0
    sampling: Sampling = Sampling()
    finish_reason: str = "stop"
    """`stop`, or `length` where it was cut."""
    response: str = ""
    """The text of the last reply."""
    messages: list[Message] = []
    """The whole conversation, where it is more than the task's messages and `response`."""
    metrics: dict[str, float] = {}
    info: dict[str, Any] = {}

    def __post_init__(self) -> None:
        self.prompt_ids = np.asarray(self.prompt_ids, _INT32)
        self.response_ids = np.asarray(self.response_ids, _INT32)
        self.logprobs = np.asarray(self.logprobs, _FLOAT32)
        if self.mask is not None:
            self.mask = np.asarray(self.mask, np.bool_)
        self.check()

    def check(self) -> None:
        """Raise unless every per-token field fits the response."""
        if self.prompt_ids.ndim != 1 or self.response_ids.ndim != 1:
            raise InputError("an experience's token ids must be flat arrays")
        length = len(self.response_ids)
        if len(self.logprobs) != length or self.mask is not None or self.arrays:
            for name, array in (("logprobs", self.logprobs), ("mask", self.mask), *self.arrays.items()):
                if array is not None and len(array) != length:
                    raise InputError(f"an experience has {length} response tokens but {len(array)} {name}")
        for start, end, _ in self.spans:
            if not 0 <= start <= end <= length:
                raise InputError(f"an experience has {length} response tokens but a version span {start}..{end}")

    @property
    def tokens(self) -> Ids:
        return np.concatenate((self.prompt_ids, self.response_ids))

    @property
    def prompt_length(self) -> int:
        return len(self.prompt_ids)

    @property
    def action_mask(self) -> NDArray[np.bool_]:
        """True for the response tokens to train on: those that the model wrote."""
        return np.ones(len(self.response_ids), np.bool_) if self.mask is None else self.mask

    @property
    def versions(self) -> Ids:
        """The version that sampled each response token; -1 where none did."""
        versions = np.full(len(self.response_ids), -1, np.int32)
        for start, end, version in self.spans:
            versions[start:end] = version
        return versions


class Group(msgspec.Struct, kw_only=True, omit_defaults=True, eq=False):
    """The experiences of one task, in order of sample and turn."""

    batch_id: str
    task: Task
    experiences: list[Experience]
    kind: Kind = "train"
    abandoned: bool = False
    """Set by a reader: it was sampled by weights that the trainer has since left behind for an earlier checkpoint."""

    @property
    def task_id(self) -> str:
        return self.task.id

    @property
    def partial(self) -> bool:
        """Whether samples are missing, which happens only where partial groups were asked for."""
        return len({experience.sample for experience in self.experiences}) < self.task.n
