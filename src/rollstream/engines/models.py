"""A run's models by name, as workflows, rewards and operators use them: ask for a reply, or score tokens."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from rollstream.cluster.handles import Directory
from rollstream.config import Config
from rollstream.config.engine import SamplingConfig
from rollstream.engines.client import Affinity, EngineClient
from rollstream.engines.protocol import Request
from rollstream.errors import PermanentError, describe
from rollstream.store.registry import Registry
from rollstream.util.aio import cancel
from rollstream.util.bridge import Bridge
from rollstream.util.loading import suggest
from rollstream.wire import Floats, Ids, Message, Sampling

log = logging.getLogger(__name__)

_LOOK_EVERY = 0.25
_AFTER_FAILURE = 2.0


class ContextFullError(PermanentError):
    """The prompt leaves no room for a reply."""


def with_overrides(sampling: Sampling, overrides: Mapping[str, Any]) -> Sampling:
    if not overrides:
        return sampling
    try:
        return Sampling(**SamplingConfig(**msgspec.structs.asdict(sampling) | dict(overrides)).model_dump())
    except ValueError as error:
        raise PermanentError(f"bad sampling settings {dict(overrides)!r}: {error}") from None


def fitted(pool: EngineClient, prompt: Ids, sampling: Sampling, seed: int) -> Request:
    """The request, with no more `max_tokens` than the model has room for."""
    limit = pool.info.max_length
    room = limit - len(prompt)
    if room < 1:
        raise ContextFullError(f"the prompt has {len(prompt)} tokens, and prompt and reply may have {limit} together")
    if sampling.max_tokens > room:
        sampling = msgspec.structs.replace(sampling, max_tokens=room)
    return Request(prompt, sampling, seed)


class Model:
    """Await its methods in async code, and just call them in blocking code. Nothing here is recorded for training."""

    def __init__(self, pool: EngineClient, bridge: Bridge, seeds: Iterator[int] | None = None) -> None:
        self._pool, self._bridge, self._seeds = pool, bridge, seeds

    def reply(self, messages: str | Sequence[Message], *, seed: int | None = None, **sampling: Any) -> Any:
        """The text of one reply. `sampling` overrides the defaults of that section, not the run's settings."""
        if seed is None:
            seed = next(self._seeds) if self._seeds else secrets.randbits(62)
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self._bridge.call(self._reply(messages, with_overrides(Sampling(), sampling), seed))

    def score(self, tokens: ArrayLike) -> Any:
        """The logprob, at temperature 1, of each token but the first. The ids must be of this model's vocabulary."""
        return self._bridge.call(self._score(np.asarray(tokens, np.int32)))

    async def _reply(self, messages: Sequence[Message], sampling: Sampling, seed: int) -> str:
        await self._pool.ready()
        tokenizer = self._pool.tokenizer
        prompt = tokenizer.encode(tokenizer.render(messages, open_reply=True))
        completion = await self._pool.generate(fitted(self._pool, prompt, sampling, seed), Affinity())
        return tokenizer.decode(completion.ids)

    async def _score(self, tokens: Ids) -> Floats:
        await self._pool.ready()
        limit = self._pool.info.max_length
        if tokens.ndim != 1 or not 2 <= len(tokens) <= limit:
            raise PermanentError(f"score takes a flat list of 2 to {limit} token ids, not shape {tokens.shape}")
        return await self._pool.score(tokens, Affinity())


class Models:
    """`models["judge"]` is the model of that name in the config."""

    def __init__(
        self, pools: Mapping[str, EngineClient], bridge: Bridge | None = None, seeds: Iterator[int] | None = None
    ) -> None:
        self._pools, self._bridge, self._seeds = pools, bridge or Bridge(), seeds

    def __getitem__(self, name: str) -> Model:
        if name not in self._pools:
            raise PermanentError(f"the config's `models` has no {name!r}: {suggest(name, self._pools)}")
        return Model(self._pools[name], self._bridge, self._seeds)

    def __iter__(self) -> Iterator[str]:
        return iter(self._pools)


@asynccontextmanager
async def auxiliary_models(config: Config, registry: Registry, directory: Directory) -> AsyncIterator[Models]:
    """For a process that is no runner, so that no scheduler tells it of engines: it finds them in the registry."""
    client = f"visitor-{secrets.token_hex(4)}"
    pools = {model: EngineClient(client, directory) for model in config.models}

    async def look() -> None:
        actors = await registry.current_actors()
        for model, pool in pools.items():
            await pool.use([actor for actor in actors if actor.replica.model == model])

    async def follow() -> None:
        while pools:
            try:
                await look()
            except Exception as error:  # Nobody awaits this task, and without it every call would wait in vain.
                log.warning("cannot reach the auxiliary models, and will try again: %s", describe(error))
                await asyncio.sleep(_AFTER_FAILURE)
            await asyncio.sleep(_LOOK_EVERY)

    following = asyncio.create_task(follow())
    try:
        yield Models(pools)
    finally:
        await cancel(following)
        for pool in pools.values():
            pool.close()
