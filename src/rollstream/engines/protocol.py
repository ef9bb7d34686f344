"""What an engine is: token ids in, token ids and their logprobs out."""

from collections.abc import Awaitable, Collection, Sequence
from pathlib import Path
from typing import Protocol

import msgspec

from rollstream.cluster.actors import ActorApi
from rollstream.errors import RollstreamError
from rollstream.weights.loader import LoadedWeights
from rollstream.weights.transports.registry import Transports
from rollstream.wire import Floats, Ids, Sampling, Span
from rollstream.wire.journal import Published
from rollstream.wire.weights import Layout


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


EngineAnswer = tuple[int, Completion | RollstreamError]
"""A request's number, with its completion or its error."""


class EngineApi(ActorApi, Protocol):
    """The methods of an engine's actor: first those that runners call, then those of the scheduler's weight sync.

    `caller` is a name that is unique to the calling process. A call whose `epoch` is that of a replaced leader raises
    FencedError.
    """

    def info(self) -> Awaitable[EngineInfo]:
        """Wait until the model is loaded, and describe it."""

    def submit(self, caller: str, requests: Sequence[tuple[int, Request]], aborts: Sequence[int]) -> Awaitable[None]:
        """Start numbered requests and abort earlier ones. Returns once the aborts have reached the engine."""

    def collect(self, caller: str, paused: bool) -> Awaitable[tuple[list[EngineAnswer], bool]]:
        """Wait for answers, or until the engine's state differs from `paused`. Returns the answers and that state."""

    def forget(self, callers: Sequence[str]) -> Awaitable[None]:
        """Abort the requests of callers that have died."""

    def score(self, tokens: Ids) -> Awaitable[Floats]:
        """Return the logprob of each token but the first."""

    def layout(self) -> Awaitable[tuple[str, Layout | None]]:
        """Return the engine's kind, and the tensors that a checkpoint for it must have."""

    def adopt(self, epoch: int) -> Awaitable[LoadedWeights]:
        """Obey this leader from now on. Returns once any update that an earlier leader began is over."""

    def prepare(self, epoch: int, publication: Published, transports: Transports) -> Awaitable[None]:
        """Fetch and check a publication's weights while the engine goes on serving."""

    def load(self, epoch: int, publication: Published, timeout: float) -> Awaitable[LoadedWeights]:
        """Swap in the prepared weights, waiting up to `timeout` seconds for running requests to end first."""

    def set_mode(self, epoch: int, asleep: bool, out_of_sync: bool, timeout: float) -> Awaitable[LoadedWeights]:
        """Put the engine to sleep or wake it. One that is `out_of_sync` starts no request."""

    def prune(
        self, transports: Transports, kinds: Collection[str], drop: Collection[str], keep: Collection[str]
    ) -> Awaitable[None]:
        """Delete the publications in `drop` from these kinds of transport, and any old ones that are not in `keep`."""
