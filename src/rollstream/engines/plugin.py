"""Loads a user's own engine, and holds it to the protocol, since no conformance suite has run on it."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np

from rollstream.config.engine import EngineConfig
from rollstream.engines.common import reply_fault, score_with
from rollstream.engines.protocol import Engine, EngineInfo, OnChunk, Request
from rollstream.errors import InputError, PermanentError, RollstreamError, describe
from rollstream.util.loading import load
from rollstream.wire import Floats, Ids
from rollstream.wire.media import Media
from rollstream.wire.tokens import Scores, Tokens

_COROUTINES = ("start", "generate", "score", "load", "load_adapter", "sleep", "wake", "wake_and_load", "close")


def load_engine_class(kind: str, base: Path) -> type[Engine]:
    """Import the class that `engine.kind` names. Raises InputError unless it implements `Engine`."""
    found = load("engine", kind, {}, base)
    if not (isinstance(found, type) and issubclass(found, Engine)):
        raise InputError(f"the engine {kind!r} must be a subclass of rollstream.Engine")
    if found.__abstractmethods__:
        raise InputError(f"the engine {kind!r} has no method {min(found.__abstractmethods__)!r}")
    for name in _COROUTINES:
        if not inspect.iscoroutinefunction(getattr(found, name)):
            raise InputError(f"the engine {kind!r}: {name} must be an `async def` that returns its result")
    for name in ("check", "is_queued"):
        if inspect.iscoroutinefunction(getattr(found, name)):
            raise InputError(f"the engine {kind!r}: {name} must be a plain `def`")
    return found


class PluginEngine(Engine):
    """A user's engine, whose every answer is checked before anything records it."""

    def __init__(self, config: EngineConfig, base: Path) -> None:
        super().__init__(config)
        self._inner = load_engine_class(config.kind, base)(config)
        self._versions = [0]
        """Every version that the engine was given, in order."""
        self._current = 0
        """The index of the version that a new request may still get, while the engine is loading the next."""

    async def start(self) -> EngineInfo:
        self._inner.uses_adapters = self.uses_adapters
        info = await self._inner.start()
        if not isinstance(info, EngineInfo):
            raise InputError(f"the engine {self.config.kind!r}: start must return a rollstream.EngineInfo")
        if self.config.tokenizer and self.config.tokenizer != info.tokenizer:
            info = msgspec.structs.replace(info, tokenizer=self.config.tokenizer, revision=None)
        return msgspec.structs.replace(info, max_length=min(info.max_length, self.config.max_length or info.max_length))

    async def generate(self, request: Request, on_chunk: OnChunk | None = None) -> Tokens:
        since = self._current
        if on_chunk is None:
            return self._checked(request, await self._inner.generate(request), since)
        chunks: list[Tokens] = []

        def forward(chunk: Tokens) -> None:
            chunks.append(self._checked(request, chunk, since, whole=False))
            if sum(map(len, chunks)) >= request.sampling.max_tokens:
                raise PermanentError(f"the engine {self.config.kind!r} sent the end of a reply as a chunk")
            on_chunk(chunks[-1])

        reply = self._checked(request, await self._inner.generate(request, forward), since)
        if chunks and not np.array_equal(sent := Tokens.join(chunks).ids, reply.ids[: len(sent)]):
            raise PermanentError(f"the engine {self.config.kind!r} returned a reply that differs from its chunks")
        return reply

    def _checked(self, request: Request, given: Tokens, since: int, *, whole: bool = True) -> Tokens:
        """Return the tokens in the types that are stored. `since` indexes the version that the request began under."""
        if not isinstance(given, Tokens):
            raise PermanentError(f"the engine {self.config.kind!r} returned a {type(given).__name__}, not Tokens")
        tokens = Tokens(
            np.asarray(given.ids, np.int32),
            np.asarray(given.logprobs, np.float32),
            given.finish_reason,
            [(int(start), int(end), int(version)) for start, end, version in given.spans],
            {name: np.asarray(array) for name, array in given.arrays.items()},
            {name: np.asarray(array) for name, array in given.input_arrays.items()},
        )
        fault = reply_fault(request, tokens, whole=whole)
        if not fault and (wrong := {version for *_, version in tokens.spans} - set(self._versions[since:])):
            fault = f"a span of version {min(wrong)}, though `load` last gave it version {self._versions[-1]}"
        if fault:
            raise PermanentError(f"the engine {self.config.kind!r} returned {fault}")
        return tokens

    def is_queued(self, request: Request) -> bool:
        return self._inner.is_queued(request)

    async def score(self, tokens: Ids, top_logprobs: int = 0, media: tuple[Media, ...] = ()) -> Floats | Scores:
        given, count = await score_with(self._inner, tokens, top_logprobs, media), len(tokens) - 1
        if not top_logprobs:
            if (logprobs := np.asarray(given, np.float32)).shape == (count,):
                return logprobs
        elif isinstance(given, Scores) and list(map(np.shape, given)) == [(count,), *[(count, top_logprobs)] * 2]:
            own, ids, top = given
            return Scores(np.asarray(own, np.float32), np.asarray(ids, np.int32), np.asarray(top, np.float32))
        raise PermanentError(f"the engine {self.config.kind!r} did not score each token but the first")

    async def load(self, folder: Path, version: int) -> None:
        with self._loading(version):
            await self._inner.load(folder, version)

    async def load_adapter(self, folder: Path, version: int, in_flight: bool) -> None:
        with self._loading(version):
            await self._inner.load_adapter(folder, version, in_flight)

    async def wake_and_load(self, folder: Path, version: int) -> None:
        with self._loading(version):
            await self._inner.wake_and_load(folder, version)

    @contextmanager
    def _loading(self, version: int) -> Iterator[None]:
        """Allow spans of this version from now on, and in later requests no others, unless the engine refuses it."""
        self._versions.append(version)
        try:
            yield
        except InputError:
            self._versions.append(self._versions[-2])
            raise
        finally:
            self._current = len(self._versions) - 1

    async def sleep(self) -> None:
        await self._inner.sleep()

    async def wake(self) -> None:
        await self._inner.wake()

    def check(self) -> None:
        try:
            self._inner.check()
        except Exception as error:
            raise RollstreamError(describe(error)) from error

    async def close(self) -> None:
        await self._inner.close()
