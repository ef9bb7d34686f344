"""What an engine is: token ids in, token ids and their logprobs out."""

from pathlib import Path
from typing import Protocol

import msgspec

from rollstream.wire import Floats, Ids, Sampling, Span


class EngineInfo(msgspec.Struct):
    max_length: int
    """The most tokens in a sequence, prompt included."""
    tokenizer: str | None
    """The name or folder to load the tokenizer from; None is `sim`'s bytes."""
    trust_remote_code: bool = False
    revision: str | None = None
    """The tokenizer's, where the config pins one."""


class Request(msgspec.Struct, array_like=True):
    """One sample. The caller sees to it that the prompt and `max_tokens` fit the engine's length."""

    prompt: Ids
    sampling: Sampling
    seed: int


class Completion(msgspec.Struct, array_like=True):
    ids: Ids
    """As sampled, with the end-of-turn token if there was one."""
    logprobs: Floats
    """Of the distribution sampled from. At temperature 0 there is none, and they are the model's at temperature 1."""
    finish_reason: str
    """`stop` or `length`."""
    spans: list[Span]


class Engine(Protocol):
    """Built from an `EngineConfig`. No method may block the event loop, which also sends the heartbeat."""

    async def start(self) -> EngineInfo:
        """Load the model."""

    async def generate(self, request: Request) -> Completion:
        """Called for many requests at once. Cancelling it aborts the request in the engine."""

    async def score(self, tokens: Ids) -> Floats:
        """The logprob, at temperature 1, of each token but the first, given those before it."""

    async def load(self, folder: Path, version: int) -> None:
        """Swap in the checked safetensors of `folder`, and drop every cached prefix.

        Running requests go on under the new weights, or finish under the old where the engine cannot tell which token
        came from which: their spans say. The caller sends no new request meanwhile. An engine starts at version 0.
        After a failure the old weights still serve, or `check` raises.
        """

    async def sleep(self) -> None:
        """Give up the GPU's memory. The caller has no request running, and calls `wake` before anything else."""

    async def wake(self) -> None: ...

    def check(self) -> None:
        """Raise if the engine has died."""

    async def close(self) -> None: ...
