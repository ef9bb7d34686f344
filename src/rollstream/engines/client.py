"""The client through which a process calls one model's engines. If an engine dies, its replies go on in another.

A request that was in two engines when they died is a suspect, and is sent again only in isolation. A runner's attempt
reports that as its `crash`, and the scheduler quarantines its slice. Any other process isolates the request itself.
A long reply is likelier to meet deaths by chance, so one whose reply had grown in that engine counts for half.
"""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeVar

from rollstream.cluster.handles import ActorLostError, Directory, Handle
from rollstream.cluster.ids import ActorId
from rollstream.config import Config
from rollstream.engines.channel import EngineChannel, IsolatedChannel
from rollstream.engines.chunks import PartialReply
from rollstream.engines.clock import SampleClock
from rollstream.engines.host import EngineDiedError
from rollstream.engines.isolation import is_isolated, isolated_name
from rollstream.engines.protocol import Completion, EngineApi, EngineInfo, Request
from rollstream.errors import PermanentError
from rollstream.rendering.renderer import Renderer, load_renderer
from rollstream.wire import Floats, Ids
from rollstream.wire.leases import EngineCrash
from rollstream.wire.media import Media
from rollstream.wire.tokens import Scores

A = TypeVar("A")
R = TypeVar("R")
_Method = Callable[[EngineChannel, A, SampleClock], Awaitable[R]]

_DEATHS_TO_SUSPECT = 2
_SOLO_DEATHS_TO_REFUSE = 2


@dataclass(slots=True)
class Affinity:
    """The engine that related requests go to, since it has their prefix cached."""

    engine: ActorId | None = None


class AttemptRequests:
    """What the requests of one attempt share, whichever model they go to."""

    def __init__(self, isolated: bool) -> None:
        self.isolated = isolated
        self.crash: EngineCrash | None = None
        """The death that the attempt is suspected of. From then on its requests wait until it is stopped."""

    def suspect(self, crash: EngineCrash) -> None:
        self.crash = self.crash or crash


class _ChannelPool:
    """One caller's channels to the engines of one model."""

    def __init__(self, caller: str) -> None:
        self._caller = caller
        self.channels: dict[ActorId, EngineChannel] = {}
        self.available = asyncio.Event()
        self.refresh()

    async def connect(self, actor: Handle[EngineApi]) -> None:
        await actor.remote.forget([self._caller])  # A channel that broke may have left requests running.
        kind = IsolatedChannel if is_isolated(self._caller) else EngineChannel
        self.channels[actor.id] = kind(await actor.connect(), self._caller, self.refresh)

    def open_channels(self) -> list[EngineChannel]:
        return [channel for channel in self.channels.values() if channel.open]

    async def choose(self, affinity: Affinity, clock: SampleClock) -> EngineChannel:
        """Return the channel to the affinity's engine, or else to the least loaded one. Waits until there is one."""
        channel = self.channels.get(affinity.engine) if affinity.engine else None
        if not channel or not channel.open:
            while not (channels := self.open_channels()):
                with clock.waiting():
                    await self.available.wait()
            channel = min(channels, key=_preference)
            affinity.engine = channel.actor.id
        return channel

    def refresh(self) -> None:
        self.available.set() if self.open_channels() else self.available.clear()


def _preference(channel: EngineChannel) -> tuple[bool, int]:
    if isinstance(channel, IsolatedChannel):
        # Isolated requests keep to one engine, which leaves the others to the rest of the run.
        return not channel.holders, channel.actor.id.replica.index
    return channel.paused, len(channel.pending)


class EngineClient:
    """Balances requests over the engines of one model, and provides that model's renderer."""

    def __init__(self, caller: str, directory: Directory, config: Config, model: str, isolates: bool = True) -> None:
        """`caller` is a name that is unique to this process, and `model` is a key of `config.engines`.

        `isolates` says whether the process ever sends isolated requests.
        """
        self.settings, self._base, self._directory = config.engines[model], config.base, directory
        self.name = f"{model}:{self.settings.model}"
        """The model's name in the config, with the folder or repository that it stands for."""
        self._pools = [_ChannelPool(caller)]
        """The channels for ordinary requests, and then those for isolated ones."""
        if isolates:
            self._pools.append(_ChannelPool(isolated_name(caller)))
        self._updating, self._isolating = asyncio.Lock(), asyncio.Lock()
        self._loaded: tuple[EngineInfo, Renderer] | None = None
        self._attempt: AttemptRequests | None = None

    def for_attempt(self, attempt: AttemptRequests) -> Self:
        """Return a client with the same channels, whose requests are those of this attempt."""
        client = copy.copy(self)
        client._attempt = attempt
        return client

    @property
    def info(self) -> EngineInfo:
        assert self._loaded, "no engine has been connected yet"
        return self._loaded[0]

    @property
    def renderer(self) -> Renderer:
        assert self._loaded, "no engine has been connected yet"
        return self._loaded[1]

    async def use(self, engines: Collection[ActorId]) -> bool:
        """Call these engines from now on, and no others. Returns whether the model's tokenizer is loaded."""
        async with self._updating:
            for pool in self._pools:
                for engine, channel in list(pool.channels.items()):
                    if engine not in engines or not channel.open:
                        pool.channels.pop(engine).close()
                for engine in set(engines) - pool.channels.keys():
                    with suppress(ActorLostError):
                        if actor := await self._directory.find(engine):
                            await self._load_renderer(actor)
                            await pool.connect(actor)
                pool.refresh()
            return self._loaded is not None

    async def _load_renderer(self, actor: Handle[EngineApi]) -> None:
        if not self._loaded:
            info = await actor.remote.info()
            source = info.tokenizer, info.trust_remote_code, info.revision
            self._loaded = info, await asyncio.to_thread(load_renderer, self.settings, self._base, source)

    @property
    def connected(self) -> list[ActorId]:
        """The engines to which every channel is open."""
        return sorted(set.intersection(*({each.actor.id for each in pool.open_channels()} for pool in self._pools)))

    async def ready(self) -> None:
        """Wait until `info` and `renderer` are available."""
        while not self._loaded:
            await self._pools[0].available.wait()

    def generate(self, request: Request, affinity: Affinity) -> Awaitable[Completion]:
        """Sample a whole reply."""
        return self.complete(PartialReply(request), affinity, SampleClock())

    def complete(self, reply: PartialReply, affinity: Affinity, clock: SampleClock) -> Awaitable[Completion]:
        """Sample the rest of a reply, and return all of it. If the engine dies, it goes on from its last chunk."""
        return self._route(EngineChannel.generate, reply, affinity, clock)

    def score(
        self,
        tokens: Ids,
        affinity: Affinity,
        clock: SampleClock | None = None,
        top_logprobs: int = 0,
        media: tuple[Media, ...] = (),
    ) -> Awaitable[Floats | Scores]:
        method = partial(EngineChannel.score, top_logprobs=top_logprobs, media=media)
        return self._route(method, tokens, affinity, clock or SampleClock())

    async def _route(self, method: _Method[A, R], argument: A, affinity: Affinity, clock: SampleClock) -> R:
        """Call `method` on an engine, and again on another if that one dies, until the request is a suspect."""
        attempt, deaths = self._attempt, 0.0
        if attempt and attempt.isolated:
            return await self._route_isolated(method, argument, affinity, clock)
        while deaths < _DEATHS_TO_SUSPECT:
            channel = await self._choose(self._pools[0], affinity, clock)
            try:
                return await method(channel, argument, clock)
            except EngineDiedError:
                if channel.state != "held":
                    deaths += 0.5 if isinstance(argument, PartialReply) and argument.length > argument.resumed else 1
                if attempt and deaths >= _DEATHS_TO_SUSPECT:
                    attempt.suspect(EngineCrash(str(channel.actor.id), channel.loss))
        if attempt:
            await _until_stopped(clock)
        async with self._isolating:
            return await self._route_isolated(method, argument, affinity, clock)

    async def _route_isolated(self, method: _Method[A, R], argument: A, affinity: Affinity, clock: SampleClock) -> R:
        attempt, deaths = self._attempt, 0
        while deaths < _SOLO_DEATHS_TO_REFUSE:
            channel = await self._choose(self._pools[1], affinity, clock)
            assert isinstance(channel, IsolatedChannel)
            try:
                async with channel.reserved(attempt, clock):
                    return await method(channel, argument, clock)
            except EngineDiedError:
                if channel.state != "held" and attempt:
                    attempt.suspect(EngineCrash(str(channel.actor.id), channel.loss, channel.holders_at_death))
                deaths += channel.state != "held"
        loss = channel.loss or f"{channel.actor.id} is gone"
        raise PermanentError(f"a request crashed or hung its engine twice while it ran alone: {loss}")

    async def _choose(self, pool: _ChannelPool, affinity: Affinity, clock: SampleClock) -> EngineChannel:
        channel = await pool.choose(affinity, clock)
        if self._attempt and self._attempt.crash:
            await _until_stopped(clock)
        return channel

    async def flush(self) -> None:
        """Wait until every abort so far has reached its engine."""
        for channel in self._channels():
            await channel.sent.wait()

    def close(self) -> None:
        for channel in self._channels():
            channel.close()

    def _channels(self) -> list[EngineChannel]:
        return [channel for pool in self._pools for channel in pool.channels.values()]


async def _until_stopped(clock: SampleClock) -> None:
    """Wait for the scheduler to stop the attempt. An exception might be caught by the workflow, and become a reward."""
    with clock.waiting():
        await asyncio.Future()
