"""The interfaces of an engine and of its actor: token ids go in, and token ids and their logprobs come out."""

from collections.abc import Awaitable, Collection, Sequence
from pathlib import Path
from typing import Protocol

import msgspec

from rollstream.cluster.actors import ActorApi
from rollstream.errors import RollstreamError
from rollstream.weights.loader import LoadedWeights
from rollstream.weights.transports.registry import Transports
from rollstream.wire import Floats, Ids, Sampling
from rollstream.wire.journal import Published
from rollstream.wire.tokens import Tokens
from rollstream.wire.weights import Layout


class EngineInfo(msgspec.Struct):
    """The length limit and the tokenizer of an engine's model."""

    max_length: int
    """The most tokens in a sequence, prompt included."""
    tokenizer: str | None
    """The name or folder to load the tokenizer from, or None for the `sim` engine's byte tokenizer."""
    trust_remote_code: bool = False
    revision: str | None = None
    """The tokenizer's revision, if the config pins one."""


class Constraint(msgspec.Struct, frozen=True):
    """What the whole text of a reply must match. Exactly one field is set."""

    schema: str | None = None
    """A JSON schema, as JSON text."""
    regex: str | None = None
    choices: tuple[str, ...] | None = None


class Request(msgspec.Struct, array_like=True):
    """A request for one completion. The caller ensures that the prompt and `max_tokens` fit in `max_length`."""

    prompt: Ids
    sampling: Sampling
    seed: int
    stop_ids: tuple[int, ...] = ()
    """Tokens that end the reply besides the model's own end tokens, unless `sampling.ignore_eos` is set."""
    constraint: Constraint | None = None


Completion = Tokens
"""All the tokens that an engine sampled for one request, with their `finish_reason`."""


class Engine(Protocol):
    """An inference engine, built from an `EngineConfig`.

    No method may block the event loop, which also sends the actor's heartbeat.
    """

    async def start(self) -> EngineInfo:
        """Load the model."""

    async def generate(self, request: Request) -> Completion:
        """Sample a completion. Many calls run at once, and cancelling one aborts its request in the engine."""

    async def score(self, tokens: Ids) -> Floats:
        """Return the logprob, at temperature 1, of each token but the first, given the tokens before it."""

    async def load(self, folder: Path, version: int) -> None:
        """Swap in the checked safetensors of `folder`, and drop every cached prefix.

        Running requests continue under the new weights. If the engine cannot tell which weights gave which token, they
        finish under the old ones instead. Their spans record which happened. The caller sends no new request meanwhile.
        An engine starts at version 0. After a failure, either the old weights still serve or `check` raises.
        """

    async def sleep(self) -> None:
        """Release the GPU's memory. The caller has no request running, and calls `wake` before anything else."""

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
