"""A run's models by name, as workflows, rewards and operators use them: ask for a reply, or score tokens."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from rollstream.cluster.handles import Directory
from rollstream.config import Config
from rollstream.config.engine import MAX_TOP_LOGPROBS, SamplingConfig
from rollstream.engines.client import Affinity, EngineClient
from rollstream.engines.protocol import Completion, Request
from rollstream.errors import ContextFullError as ContextFullError  # Release 0.1.0 has it at this path.
from rollstream.errors import PermanentError, describe
from rollstream.rendering.conversation import Conversation, checked
from rollstream.rendering.stops import before_stop, cut_at_stop
from rollstream.store.registry import Registry
from rollstream.util.aio import cancel
from rollstream.util.bridge import Bridge
from rollstream.util.loading import suggest
from rollstream.wire import Floats, Ids, Message, Sampling
from rollstream.wire.media import Media
from rollstream.wire.messages import images_in
from rollstream.wire.tokens import Scores

log = logging.getLogger(__name__)

_POLL_INTERVAL = 0.25
_RETRY_DELAY = 2.0


def with_overrides(sampling: Sampling, overrides: Mapping[str, Any]) -> Sampling:
    """Return the sampling settings with some of them replaced. Raises PermanentError if an override is invalid."""
    if not overrides:
        return sampling
    try:
        return Sampling(**SamplingConfig(**msgspec.structs.asdict(sampling) | dict(overrides)).model_dump())
    except ValueError as error:
        raise PermanentError(f"bad sampling settings {dict(overrides)!r}: {error}") from None


def fit_request(client: EngineClient, request: Request) -> None:
    """Cut a request's `max_tokens` to fit the model's context. Raises ContextFullError if no token fits."""
    length, limit = len(request.prompt), client.info.max_length
    if length >= limit:
        raise ContextFullError(f"the prompt has {length} tokens, and prompt and reply may have {limit} together")
    if request.sampling.max_tokens > limit - length:
        request.sampling = msgspec.structs.replace(request.sampling, max_tokens=limit - length)


class ModelCaller:
    """Sends a `Model`'s calls to its engines. A sample has a subclass, which answers from its journal where it can."""

    def generate(self, client: EngineClient, request: Request, *, seeded: bool) -> Awaitable[Completion]:
        """Sample a reply. Unless the request is `seeded`, its seed is the caller's to choose."""
        if not seeded:
            request.seed = secrets.randbits(62)
        return client.generate(request, Affinity())

    def score(
        self, client: EngineClient, tokens: Ids, top_logprobs: int, media: tuple[Media, ...]
    ) -> Awaitable[Floats | Scores]:
        return client.score(tokens, Affinity(), None, top_logprobs, media)


class Model:
    """One of the run's models, for replies and logprobs that are not recorded for training.

    Await its methods in async code, and call them without `await` in blocking code.
    """

    def __init__(self, client: EngineClient, bridge: Bridge, caller: ModelCaller) -> None:
        self._client, self._bridge, self._caller = client, bridge, caller

    def reply(self, messages: str | Sequence[Message], *, seed: int | None = None, **sampling: Any) -> Any:
        """Sample one reply.

        Args:
            messages: The conversation, or the text of one user message.
            seed: The sampling seed. By default it derives from the sample's seed on a runner, and is random elsewhere.
            **sampling: Fields of `Sampling`. The others have that class's defaults, not the run's settings.

        Returns:
            The reply's text. A thought is left out if its markers are special tokens, since the text would not show
            where it ends.

        Raises:
            ContextFullError: The messages fill the model's context.
        """
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self._bridge.call(self._reply(messages, with_overrides(Sampling(), sampling), seed))

    def score(self, tokens: ArrayLike, *, top_logprobs: int = 0, media: Sequence[Media] = ()) -> Any:
        """Compute the logprobs of a sequence, at temperature 1.

        Args:
            tokens: A flat sequence of ids in this model's vocabulary, from 2 up to its `max_length` long.
            top_logprobs: How many of the likeliest tokens to return for each place, if any.
            media: The images that the sequence has placeholders for, such as `Experience.media`.

        Returns:
            A float32 array with the logprob of each token but the first. With `top_logprobs` it is the first field
            of a `Scores`.
        """
        return self._bridge.call(self._score(np.asarray(tokens, np.int32), top_logprobs, tuple(media)))

    async def _reply(self, messages: Sequence[Message], sampling: Sampling, seed: int | None) -> str:
        await self._client.ready()
        renderer, messages = self._client.renderer, checked(messages)
        await renderer.prepare(media := images_in(messages))
        prompt = renderer.prompt(Conversation(messages))
        request = Request(prompt.ids, sampling, seed or 0, renderer.stop_ids(), media=media)
        fit_request(self._client, request)
        completion = await self._caller.generate(self._client, request, seeded=seed is not None)
        completion = cut_at_stop(renderer.tokenizer, completion, sampling.stop)
        text = renderer.tokenizer.decode(completion.ids)
        if not renderer.thought_is_text:
            end_token = renderer.end_token(completion.ids, completion.finish_reason, None, sampling.stop)
            text = renderer.parse(prompt, completion.ids, text, end_token).content
        return before_stop(text, sampling.stop)

    async def _score(self, tokens: Ids, top_logprobs: int, media: tuple[Media, ...]) -> Floats | Scores:
        await self._client.ready()
        limit = self._client.info.max_length
        if tokens.ndim != 1 or not 2 <= len(tokens) <= limit:
            why = f": that is the max_length of {self._client.name}" if tokens.size > limit else ""
            raise PermanentError(f"score takes a flat list of 2 to {limit} token ids, not shape {tokens.shape}{why}")
        if not isinstance(top_logprobs, int) or not 0 <= top_logprobs <= MAX_TOP_LOGPROBS:
            raise PermanentError(f"top_logprobs is a number from 0 to {MAX_TOP_LOGPROBS}, not {top_logprobs!r:.40}")
        if not all(isinstance(one, Media) for one in media):
            raise PermanentError("score takes `media` as rs.image returns them, and as `Experience.media` has them")
        return await self._caller.score(self._client, tokens, top_logprobs, media)


class Models:
    """The run's models by name: `models["judge"]` is the `Model` of that name under the config's `models`.

    Workflows get it as `ctx.models`, and rewards and operators through a parameter called `models`. Iterating gives the
    names. An unknown name raises PermanentError.
    """

    def __init__(
        self, clients: Mapping[str, EngineClient], bridge: Bridge | None = None, caller: ModelCaller | None = None
    ) -> None:
        self._clients, self._bridge, self._caller = clients, bridge or Bridge(), caller or ModelCaller()

    def __getitem__(self, name: str) -> Model:
        if name not in self._clients:
            raise PermanentError(f"the config's `models` has no {name!r}: {suggest(name, self._clients)}")
        return Model(self._clients[name], self._bridge, self._caller)

    def __iter__(self) -> Iterator[str]:
        return iter(self._clients)


@asynccontextmanager
async def auxiliary_models(config: Config, registry: Registry, directory: Directory) -> AsyncIterator[Models]:
    """Connect to the auxiliary models from a process that is not a runner.

    The scheduler tells only runners of engines, so this polls the registry for them.
    """
    caller = f"client-{secrets.token_hex(4)}"
    clients = {model: EngineClient(caller, directory, config, model) for model in config.models}

    async def update_engines() -> None:
        actors = await registry.current_actors()
        for model, client in clients.items():
            await client.use([actor for actor in actors if actor.replica.model == model])

    async def poll() -> None:
        while clients:
            try:
                await update_engines()
            except Exception as error:  # Nobody awaits this task, and if it ended, every call would wait for ever.
                log.warning("cannot reach the auxiliary models, and will try again: %s", describe(error))
                await asyncio.sleep(_RETRY_DELAY)
            await asyncio.sleep(_POLL_INTERVAL)

    poller = asyncio.create_task(poll())
    try:
        yield Models(clients)
    finally:
        await cancel(poller)
        for client in clients.values():
            client.close()
