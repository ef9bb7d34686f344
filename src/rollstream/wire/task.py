"""A task, and how its replies are sampled."""

from typing import Any, Literal

import msgspec

from rollstream.errors import InputError

Message = dict[str, Any]
Kind = Literal["train", "eval"]


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True):
    """The settings that a reply is sampled with. It is immutable.

    Logprobs are of the distribution that is left after any constraint, `repetition_penalty`, `temperature`, `min_p`,
    `top_k` and `top_p`, in that order.
    """

    max_tokens: int = 256
    """The most tokens in one reply."""
    temperature: float = 1.0
    """The temperature. 0 is greedy."""
    top_p: float = 1.0
    """The probability mass of the likeliest tokens to sample from."""
    top_k: int = 0
    """The number of the likeliest tokens to sample from, or 0 for all."""
    ignore_eos: bool = False
    """Whether to go on to `max_tokens` past the end-of-turn token."""
    stop: tuple[str, ...] = ()
    """Strings that end a reply. Its text ends before the string, and its ids with the token that completes it."""
    min_p: float = 0.0
    """The least probability of a token to sample from, as a share of the likeliest token's."""
    repetition_penalty: float = 1.0
    """The penalty on tokens that are in the prompt or the reply so far, as in vLLM and transformers. 1 is none."""
    top_logprobs: int = 0
    """How many of the likeliest tokens to deliver for each sampled one, as the arrays `top_ids` and `top_logprobs`."""


DISTRIBUTION_SETTINGS = ("temperature", "min_p", "top_k", "top_p", "repetition_penalty")
"""The fields of `Sampling` that shape the distribution."""


class Task(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One prompt, to be sampled `n` times. Give either `prompt` or `messages`."""

    id: str = ""
    """The task's id, unique in its batch. If it is empty, submitting sets it to the task's index there."""
    prompt: str | None = None
    """The prompt, as the text of one user message."""
    messages: list[Message] = []
    """The prompt as a conversation, each message with a `role` and a `content`. It is filled in from `prompt`."""
    reference: str | None = None
    """The expected answer, for the reward."""
    n: int = 1
    """The number of samples, which make up the task's group."""
    data: dict[str, Any] = {}
    """Anything else that the workflow or the reward needs, such as a file's other columns."""
    workflow: str | None = None
    """A name under the config's `workflow`, never an import path. By default, the first."""
    reward: str | None = None
    """A name under the config's `reward`, never an import path. By default, the first."""
    workflow_args: dict[str, Any] = {}
    """Keyword arguments for the workflow."""
    reward_args: dict[str, Any] = {}
    """Keyword arguments for the reward. For a reward of several parts, they go under each part's name."""
    sampling: dict[str, Any] = {}
    """Overrides of the config's `sampling` settings."""
    taskset: str | None = None
    """The name of the task set that it came from, if any."""
    row: int | None = None
    """Its index in that task set, from 0."""
    tools: list[dict[str, Any]] = []
    """OpenAI-style schemas of the tools to offer the model for this task."""
    chat_template_kwargs: dict[str, Any] = {}
    """Overrides of the config's `engine.chat_template_kwargs`."""

    def __post_init__(self) -> None:
        if not isinstance(self.n, int) or self.n < 1:
            raise InputError(f"task {self.id!r}: n must be a whole number of at least 1, not {self.n!r}")
        if self.prompt is not None and not self.messages:
            self.messages = [{"role": "user", "content": self.prompt}]
