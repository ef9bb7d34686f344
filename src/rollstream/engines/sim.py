"""An engine with no model and a set latency, for tests, drills and benchmarks."""

import asyncio
import random
import zlib
from functools import cache
from pathlib import Path

import numpy as np
from pydantic import Field

from rollstream.config.engine import EngineConfig
from rollstream.config.section import Section
from rollstream.engines.common import read_args
from rollstream.engines.protocol import Completion, EngineInfo, Request
from rollstream.rendering.tokenizer import ByteTokenizer
from rollstream.wire import Floats, Ids

_TABLE_SIZE = 1 << 18


class SimArgs(Section):
    """The `engine.args` of the `sim` engine."""

    latency: float = Field(0, ge=0)
    """The mean seconds that a reply takes."""
    spread: float = Field(0, ge=0)
    """The sigma of a log-normal factor on the latency, for a long tail."""
    replies: list[str] = []
    """Texts to choose from by the seed. Without them, a reply is `max_tokens` letters."""

    def seconds(self, seed: int) -> float:
        """Return the latency of the request that has this seed."""
        if not self.spread:
            return self.latency
        return self.latency * random.Random(seed).lognormvariate(-(self.spread**2) / 2, self.spread)


@cache
def _table() -> tuple[Ids, Floats]:
    """Return the fixed random letters and logprobs that replies are sliced from."""
    generator = np.random.default_rng(0)
    ids = generator.integers(ord("a"), ord("z") + 1, 2 * _TABLE_SIZE, dtype=np.int32)
    return ids, -generator.random(2 * _TABLE_SIZE, dtype=np.float32)


def expected(prompt: Ids, seed: int, length: int) -> tuple[Ids, Floats]:
    """Return the letters and logprobs that `sim` samples, so that a checker can tell whether they arrived intact."""
    ids, logprobs = _table()
    start = (seed + zlib.crc32(prompt.tobytes())) % _TABLE_SIZE
    return ids[start : start + length], logprobs[start : start + length]


class SimEngine:
    """An `Engine` whose reply depends only on the request, and which records versions but loads no weights."""

    def __init__(self, config: EngineConfig) -> None:
        self._args = read_args(SimArgs, config)
        self._max_length = min(config.max_length or 32_768, _TABLE_SIZE)
        self.version = 0

    async def start(self) -> EngineInfo:
        return EngineInfo(self._max_length, None)

    async def generate(self, request: Request) -> Completion:
        args, version = self._args, self.version
        if args.latency:
            await asyncio.sleep(args.seconds(request.seed))
        ids, logprobs = expected(request.prompt, request.seed, request.sampling.max_tokens)
        if args.replies:
            reply = args.replies[request.seed % len(args.replies)]
            ids = np.array([*reply.encode(), ByteTokenizer.END], np.int32)[: len(ids)]
        reason = "stop" if ids[-1] == ByteTokenizer.END else "length"
        return Completion(ids, logprobs[: len(ids)], reason, [(0, len(ids), version)])

    async def score(self, tokens: Ids) -> Floats:
        return _table()[1][tokens[1:] % _TABLE_SIZE]

    async def load(self, folder: Path, version: int) -> None:
        self.version = version

    async def sleep(self) -> None:
        """Do nothing, since there is no GPU memory to release."""

    async def wake(self) -> None:
        """Do nothing, since `sleep` released nothing."""

    def check(self) -> None:
        """Do nothing, since no part of this engine can die."""

    async def close(self) -> None:
        """Do nothing, since this engine has no resources."""
