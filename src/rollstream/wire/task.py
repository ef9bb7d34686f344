"""A task, and how its replies are sampled."""

from typing import Any, Literal

import msgspec

from rollstream.errors import InputError

Message = dict[str, Any]
Kind = Literal["train", "eval"]


class Sampling(msgspec.Struct, frozen=True, omit_defaults=True):
    """Logprobs are of the distribution that is left after temperature, top_k and top_p, in that order."""

    max_tokens: int = 256
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    ignore_eos: bool = False


class Task(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One prompt, to be sampled `n` times. Give `prompt` or `messages`; `messages` is then always filled."""

    id: str = ""
    """Unique in its batch. Left empty, it becomes the task's position there."""
    prompt: str | None = None
    messages: list[Message] = []
    reference: str | None = None
    n: int = 1
    data: dict[str, Any] = {}
    """Anything else that the workflow or the reward needs: a file's other columns."""
    workflow: str | None = None
    """A name that the config lists, never an import path; likewise `reward`."""
    reward: str | None = None
    workflow_args: dict[str, Any] = {}
    reward_args: dict[str, Any] = {}
    sampling: dict[str, Any] = {}
    """Overrides of the config's sampling settings."""
    taskset: str | None = None
    row: int | None = None
    """With `taskset`, where in a task set this came from."""

    def __post_init__(self) -> None:
        if not isinstance(self.n, int) or self.n < 1:
            raise InputError(f"task {self.id!r}: n must be a whole number of at least 1, not {self.n!r}")
        if self.prompt is not None and not self.messages:
            self.messages = [{"role": "user", "content": self.prompt}]
