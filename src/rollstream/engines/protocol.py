"""The interfaces of an engine and of its actor: token ids go in, and token ids and their logprobs come out."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import msgspec

from rollstream.cluster.actors import ActorApi
from rollstream.config.engine import EngineConfig
from rollstream.errors import InputError, PermanentError, RollstreamError
from rollstream.weights.loader import LoadedWeights
from rollstream.weights.transports.registry import Transports
from rollstream.wire import Floats, Ids, Sampling
from rollstream.wire.journal import Published
from rollstream.wire.media import Media
from rollstream.wire.tokens import Scores, Tokens
from rollstream.wire.weights import Layout


class EngineInfo(msgspec.Struct):
    """The description that an engine gives of itself once it has started."""

    max_length: int
    """The most tokens in a sequence, prompt included."""
    tokenizer: str | None
    """The name or folder to load the tokenizer from, or None for the `sim` engine's byte tokenizer."""
    trust_remote_code: bool = False
    """Whether loading the tokenizer may run its repository's code."""
    revision: str | None = None
    """The tokenizer's revision, if the config pins one."""
    capabilities: Collection[str] = ()
    """The [capabilities](engines.md#capabilities) that the engine has. Whatever needs another is refused."""
    remedies: dict[str, str] = {}
    """What a user can do about a capability that the engine lacks, by its name. The refusal ends with this."""
    dtype: str | None = None
    """The dtype that the engine holds its weights in, such as `bfloat16`. Publications are cast to it."""


class Constraint(msgspec.Struct, frozen=True):
    """What the whole text of a reply must match. Exactly one field is set."""

    schema: str | None = None
    """A JSON schema, as JSON text."""
    regex: str | None = None
    """A regular expression, with no look-around and no back-references."""
    choices: tuple[str, ...] | None = None
    """The texts to choose from."""
    grammar: str | None = None
    """A grammar in llguidance's dialect of Lark. Only an engine with the capability `grammar` is given one."""


class Request(msgspec.Struct, array_like=True):
    """A request for one completion. The caller ensures that the prompt and `max_tokens` fit in `max_length`."""

    prompt: Ids
    """The token ids to continue."""
    sampling: Sampling
    """The sampling settings."""
    seed: int
    """The seed of this reply's own random stream."""
    stop_ids: tuple[int, ...] = ()
    """Tokens that end the reply besides the model's own end tokens, unless `sampling.ignore_eos` is set."""
    constraint: Constraint | None = None
    """What the reply must match, if anything."""
    media: tuple[Media, ...] = ()
    """The prompt's media, in the order of their placeholders, which `prompt` has in their expanded form."""
    chunk_tokens: int = 0
    """The number of tokens after which the caller wants the next chunk of the reply, or 0 for no chunks."""
    chunk_seconds: float = 0
    """The time between chunks that the caller prefers. An engine may hold a chunk back, and let it grow, until then."""
    offset: int = 0
    """How many of the prompt's last tokens are the start of this reply, which was interrupted. It may be ignored."""
    input_start: int = 0
    """The index in the prompt at which the reply's `input_arrays` start. The caller has the rows before it."""


OnChunk = Callable[[Tokens], None]
Completion = Tokens
"""All the tokens that an engine sampled for one request, with their `finish_reason`."""


class Engine(ABC):
    """The base class of inference engines. [Your own](engines.md#your-own-engine) needs only `start` and `generate`.

    It is constructed with the config's `engine` section, or an entry of `models`, on a thread. No method may block the
    event loop, which also sends the actor's heartbeat.
    """

    uses_adapters: bool = False
    """Whether the run publishes adapters to this engine, and so never calls `load`. It is set before `start`."""

    def __init__(self, config: EngineConfig) -> None:
        self.config: EngineConfig = config
        """The engine's settings. `config.args` are for the engine to define."""

    @abstractmethod
    async def start(self) -> EngineInfo:
        """Load the model."""

    @abstractmethod
    async def generate(self, request: Request, on_chunk: Callable[[Tokens], None] | None = None) -> Tokens:
        """Sample a reply, and return all of it. Many calls run at once, and cancelling one aborts its request.

        Args:
            request: What to sample. It needs no capability that the engine lacks.
            on_chunk: The function to call with the new tokens each time that `request.chunk_tokens` more are sampled,
                unless they end the reply. It is passed only to an engine with the capability `chunks`.

        Raises:
            PermanentError: The request is at fault, and would fail again.
        """

    def is_queued(self, request: Request) -> bool:
        """Return whether a request still waits for the engine to start on it. Its sample's clock stops meanwhile.

        Args:
            request: The very object that a running call of `generate` was given.
        """
        return False

    async def score(self, tokens: Ids, top_logprobs: int = 0, media: tuple[Media, ...] = ()) -> Floats | Scores:
        """Return the logprob, at temperature 1, of each token but the first, given the tokens before it.

        Args:
            tokens: The token ids of a sequence.
            top_logprobs: If this is not 0, return `Scores` with as many of the likeliest tokens. It is passed only to
                an engine with the capability `score_top_logprobs`.
            media: As in a `Request`. It is passed only to an engine with the capability `image`.
        """
        raise PermanentError(f"the engine {self.config.kind!r} cannot score tokens: it has no `score` method")

    async def load(self, folder: Path, version: int) -> None:
        """Swap in new weights, and drop every cached prefix.

        Running requests continue under the new weights. If the engine cannot tell which weights gave which token, they
        finish under the old ones instead. Their spans record which happened. The caller sends no new request meanwhile.
        After a failure, either the old weights still serve or `check` raises.

        Args:
            folder: A whole checkpoint of checked safetensors, but for tied tensors, in any floating-point dtype. It may
                be deleted once this returns, or under `engine.colocate` once the next load has returned.
            version: The number for the spans of the tokens that these weights sample. An engine starts at version 0.

        Raises:
            InputError: The weights are refused, and nothing has changed.
        """
        raise InputError(f"the engine {self.config.kind!r} cannot take weights: it has no `load` method")

    async def load_adapter(self, folder: Path, version: int, in_flight: bool) -> None:
        """Serve the model's initial weights with this LoRA adapter, in place of any earlier one.

        Requests go on arriving meanwhile. Those that start once this has returned use the new adapter.

        Args:
            folder: A PEFT folder of plain LoRA on linear layers, in float32, with one rank and a scaling of 1. Its
                modules are named as in the model's own checkpoint. It may be deleted once this returns.
            version: The number for the spans of the tokens that this adapter samples.
            in_flight: Whether running requests move to the new adapter. Otherwise they finish on their own.

        Raises:
            InputError: The adapter is refused, and nothing has changed.
        """
        raise InputError(f"the engine {self.config.kind!r} cannot take an adapter: it has no `load_adapter` method")

    async def sleep(self) -> None:  # noqa: B027
        """Release the GPU's memory. No request is running, and `wake` or `wake_and_load` is the next call."""

    async def wake(self) -> None:  # noqa: B027
        """Take back the memory that `sleep` released."""

    async def wake_and_load(self, folder: Path, version: int) -> None:
        """Wake with new weights. An engine overrides this to save itself restoring the old ones first.

        Args:
            folder: As for `load`.
            version: As for `load`.

        Raises:
            InputError: The weights are refused. The next call is `sleep`, and the old weights serve after that.
        """
        await self.wake()
        await self.load(folder, version)

    def check(self) -> None:  # noqa: B027
        """Raise if the engine has died, so that it is replaced and its requests go to another."""

    async def close(self) -> None:  # noqa: B027
        """Release the engine's processes and connections."""


EngineAnswer = tuple[int, bytes | RollstreamError]
"""A request's number, with its error or its next chunk as encoded `Tokens`. The last has a `finish_reason`."""


ServingState = Literal["serving", "paused", "held"]
"""What an engine does for one caller. Deadlines run only while it is `serving`.

`held` means that the caller's requests wait and that none is in the engine, so that none can be the cause of its death.
"""


class Collected(NamedTuple):
    """An engine's news for one caller."""

    answers: list[EngineAnswer]
    state: ServingState
    queued: set[int] | None
    """The numbers of the caller's requests that wait in a queue, or None if they are those that it was last told."""


class EngineApi(ActorApi, Protocol):
    """The methods of an engine's actor: first those that runners call, then those of the scheduler's weight sync.

    `caller` is a name that is unique to the calling process. A call whose `epoch` is that of a replaced leader raises
    FencedError.
    """

    def info(self) -> Awaitable[EngineInfo]:
        """Wait until the model is loaded, and describe it."""

    def submit(self, caller: str, requests: Sequence[tuple[int, bytes]], aborts: Sequence[int]) -> Awaitable[None]:
        """Start numbered, encoded requests and abort earlier ones. Returns once the aborts have reached the engine."""

    def collect(self, caller: str, known: ServingState) -> Awaitable[Collected]:
        """Wait for answers, for a change in the queue, or until the engine's state differs from `known`."""

    def forget(self, callers: Sequence[str]) -> Awaitable[None]:
        """Abort the requests of callers that have died."""

    def score(
        self, caller: str, tokens: Ids, top_logprobs: int = 0, media: tuple[Media, ...] = ()
    ) -> Awaitable[Floats | Scores]:
        """Return what `Engine.score` does."""

    def reserve(self, caller: str) -> Awaitable[None]:
        """Hold all other callers' requests. Returns once none is running, and the engine has passed `self_test`."""

    def release(self, caller: str) -> Awaitable[None]:
        """End this caller's reservation."""

    def self_test(self) -> Awaitable[None]:
        """Run a request that no task has chosen, and raise if the engine dies of it."""

    def layout(self) -> Awaitable[tuple[str, Layout | None]]:
        """Return the engine's kind, and the tensors that a checkpoint for it must have."""

    def adopt(self, epoch: int) -> Awaitable[LoadedWeights]:
        """Obey this leader from now on. Returns once any update that an earlier leader began is over."""

    def prepare(self, epoch: int, chain: Sequence[Published], transports: Transports) -> Awaitable[None]:
        """Fetch and check the weights of a chain's last publication while the engine goes on serving."""

    def load(self, epoch: int, publication: Published, timeout: float) -> Awaitable[LoadedWeights]:
        """Swap in the prepared weights, waiting up to `timeout` seconds for running requests to end first."""

    def set_mode(self, epoch: int, asleep: bool, out_of_sync: bool, timeout: float) -> Awaitable[LoadedWeights]:
        """Put the engine to sleep or wake it. One that is `out_of_sync` starts no request."""

    def prune(
        self, transports: Transports, kinds: Collection[str], drop: Collection[str], keep: Collection[str]
    ) -> Awaitable[None]:
        """Delete the publications in `drop` from these kinds of transport, and any old ones that are not in `keep`."""
