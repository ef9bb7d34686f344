"""Experiences and groups. Their arrays' lengths are checked whenever one is built or decoded."""

import copy
from collections.abc import Callable
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollstream.errors import InputError
from rollstream.wire.media import Media, ProcessorSpec
from rollstream.wire.sharing.read_only import SharedDict, editable
from rollstream.wire.task import Kind, Message, Sampling, Task

Ids = NDArray[np.int32]
Floats = NDArray[np.float32]
Span = tuple[int, int, int]
"""(start, end, version): that version of the weights sampled the response tokens from start up to end."""

_INT32, _FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)
NO_IDS: Ids = np.empty(0, np.int32)
CONSTRAINED = "constrained"
"""The name in `Experience.arrays` of the mask of tokens that were sampled under a constraint."""
TOP_IDS, TOP_LOGPROBS = "top_ids", "top_logprobs"
"""The names in `Experience.arrays` of the sampler's likeliest tokens, likeliest first: int32 and float32 [tokens, k].

A token that could not be sampled, as under `top_p`, has the logprob -inf, and any id of the vocabulary.
"""
TEACHER_LOGPROBS, TEACHER_TOP_IDS, TEACHER_TOP_LOGPROBS = "teacher_logprobs", "teacher_top_ids", "teacher_top_logprobs"
"""The names in `Experience.arrays` of the fields of a teacher's `Scores`, which the operator `teacher` adds."""
ROUTED_EXPERTS = "routed_experts"
"""The name in `Experience.input_arrays` of each token's experts: [tokens, layers that have experts, top_k]."""


class Experience(msgspec.Struct, kw_only=True, omit_defaults=True, eq=False):
    """One trainable sequence. A sample yields one or more, usually through `Chat.experience`.

    Per-token arrays cover the response, which is everything after the prompt. The arrays that a reader or an operator
    gets are read-only: assign a new one.
    """

    prompt_ids: Ids = NO_IDS
    """The token ids before the first sampled one. A workflow's experience must have some."""
    response_ids: Ids
    """The token ids after the prompt: the replies, and any messages between them."""
    logprobs: Floats
    """Each response token's logprob under the distribution that it was sampled from, or 0 if it was not sampled."""
    mask: NDArray[np.bool_] | None = None
    """The stored value of `action_mask`, or None if every response token is trained on."""
    spans: list[Span] = []
    """The stored value of `versions`, as `(start, end, version)` for each range of sampled response tokens."""
    arrays: dict[str, NDArray[Any]] = {}
    """Further named arrays with a row for each response token, such as top-k or a teacher's logprobs."""
    reward: float | None = None
    """The reward, or None if it has not been scored."""
    advantage: float | None = None
    """The advantage, which the pipeline sets. It applies to every token that is trained on."""
    sample: int = 0
    """The index of its sample among the task's `n`, from 0. The runner sets it."""
    turn: int = 0
    """Its index among the experiences of its sample, from 0. The runner sets it."""
    seed: int = 0
    """The seed of its sample. The runner sets it."""
    sampling: Sampling = Sampling()
    """The settings that its last reply was sampled with. All its replies share their distribution."""
    finish_reason: str = "stop"
    """`stop`, or `length` if it was cut at a limit on tokens or turns."""
    response: str = ""
    """The text of the last reply. It is delivered empty if `pipeline.keep_text` is off, as is all other text."""
    reasoning: str = ""
    """The thought in the last reply, without its markers. A thought that the model never closed is all reasoning."""
    parsed_content: str | None = None
    """The stored value of `content`, or None if that is all of `response`."""
    messages: list[Message] = []
    """The whole conversation. It is delivered empty if that is only the task's messages and `response`."""
    metrics: dict[str, float] = {}
    """Numbers to report, which are reduced into the metrics of its step, batch or eval."""
    info: dict[str, Any] = {}
    """Other values for rewards, operators and the trainer: numbers, text, lists, dicts or numpy arrays."""
    input_arrays: dict[str, NDArray[Any]] = {}
    """Named arrays with a row for each token that the model read, such as expert routes: all `tokens` but the last."""
    media: tuple[Media, ...] = ()
    """The images that `tokens` has placeholders for, in order."""
    processor: ProcessorSpec | None = None
    """The processor that turns `media` into the model's inputs. The runner sets it if there are any."""

    def __post_init__(self) -> None:
        self.prompt_ids = np.asarray(self.prompt_ids, _INT32)
        self.response_ids = np.asarray(self.response_ids, _INT32)
        self.logprobs = np.asarray(self.logprobs, _FLOAT32)
        if self.mask is not None:
            self.mask = np.asarray(self.mask, np.bool_)
        self.check()

    def __deepcopy__(self, _: object) -> Self:
        # Each experience is copied apart from the others, or their copies would share messages that can be changed.
        return type(self)(**copy.deepcopy(msgspec.structs.asdict(self)))

    def check(self) -> None:
        """Raise InputError unless every per-token field fits the response. Building and storing both call this."""
        if self.prompt_ids.ndim != 1 or self.response_ids.ndim != 1:
            raise InputError("an experience's token ids must be flat arrays")
        length = len(self.response_ids)
        if len(self.logprobs) != length or self.mask is not None or self.arrays:
            for name, array in (("logprobs", self.logprobs), ("mask", self.mask), *self.arrays.items()):
                if array is not None and len(array) != length:
                    raise InputError(f"an experience has {length} response tokens but {len(array)} {name}")
        for name, array in self.input_arrays.items():
            if len(array) != (inputs := len(self.prompt_ids) + length - 1) and len(self.prompt_ids):
                raise InputError(f"an experience has {inputs} tokens before its last but {len(array)} {name}")
        for start, end, _ in self.spans:
            if not 0 <= start <= end <= length:
                raise InputError(f"an experience has {length} response tokens but a version span {start}..{end}")

    @property
    def tokens(self) -> Ids:
        """The token ids of the prompt and the response."""
        return np.concatenate((self.prompt_ids, self.response_ids))

    @property
    def prompt_length(self) -> int:
        """The number of prompt tokens."""
        return len(self.prompt_ids)

    @property
    def content(self) -> str:
        """The last reply without its reasoning and its tool calls: the answer that a user would see."""
        return self.response if self.parsed_content is None else self.parsed_content

    @property
    def constrained(self) -> NDArray[np.bool_]:
        """Whether each response token was sampled under a constraint, so that its logprob is renormalised."""
        return self.arrays.get(CONSTRAINED, np.zeros(len(self.response_ids), np.bool_))

    @property
    def action_mask(self) -> NDArray[np.bool_]:
        """Whether to train on each response token: true for those that the model sampled."""
        return np.ones(len(self.response_ids), np.bool_) if self.mask is None else self.mask

    @property
    def versions(self) -> Ids:
        """The version of the weights that sampled each response token, or -1 if it was not sampled."""
        versions = np.full(len(self.response_ids), -1, np.int32)
        for start, end, version in self.spans:
            versions[start:end] = version
        return versions


_MESSAGES = vars(Experience)["messages"]
peek_messages: Callable[[Experience], list[Message]] = _MESSAGES.__get__
"""Return an experience's messages without copying shared ones, for code that only reads them."""


def _own_messages(experience: Experience) -> list[Message]:
    """Return an experience's messages, after replacing shared ones by copies that may be changed."""
    messages = peek_messages(experience)
    if type(messages) is list and messages and type(messages[0]) is SharedDict:
        # The list stays the same one, so a shallow copy of the experience sees later changes too.
        messages[:] = map(editable, messages)
    return messages


# msgspec reads a field's slot directly, so encoding, pickling and `replace` copy no message.
Experience.messages = property(_own_messages, _MESSAGES.__set__)  # type: ignore[assignment]


class Group(msgspec.Struct, kw_only=True, omit_defaults=True, eq=False):
    """All the experiences of one task."""

    batch_id: str
    """The id of the batch that the task was submitted in."""
    task: Task
    """The task that was sampled."""
    experiences: list[Experience]
    """The experiences, in order of sample and turn."""
    kind: Kind = "train"
    """Whether the task is for training or for an eval."""
    abandoned: bool = False
    """Whether weights that the trainer has since given up for an earlier checkpoint sampled it. A reader sets it."""

    @property
    def task_id(self) -> str:
        """The task's id."""
        return self.task.id

    @property
    def partial(self) -> bool:
        """Whether some of the task's `n` samples are missing, because a `Closing` or an operator dropped them."""
        return len({experience.sample for experience in self.experiences}) < self.task.n


def messages_of(experience: Experience, task: Task) -> list[Message]:
    """Return an experience's messages, to read only. Those that follow from its task and response are not stored."""
    return peek_messages(experience) or [*task.messages, {"role": "assistant", "content": experience.response}]
