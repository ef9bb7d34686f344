"""An engine with no model and a set latency, for tests, drills and benchmarks."""

import asyncio
import math
import random
import string
import zlib
from functools import cache
from pathlib import Path

import numpy as np
from pydantic import Field

from rollstream.config.engine import EngineConfig
from rollstream.config.section import Section
from rollstream.engines.capabilities import SETTINGS
from rollstream.engines.common import read_args, stop_ids_of
from rollstream.engines.protocol import Engine, EngineInfo, OnChunk, Request
from rollstream.engines.tokenizer import last_id
from rollstream.engines.watchdog import EngineCore
from rollstream.rendering.stops import completes_stop
from rollstream.rendering.tokenizer import HuggingFaceTokenizer, load_tokenizer
from rollstream.wire import Floats, Ids
from rollstream.wire.experience import TOP_IDS, TOP_LOGPROBS
from rollstream.wire.media import Media
from rollstream.wire.tokens import Scores, Tokens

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


class SimEngine(Engine, EngineCore):
    """An `Engine` whose reply depends only on the request, and which records versions but loads no weights."""

    # It has no distribution, so any setting that would reshape one is met.
    capabilities = SETTINGS | {"chunks", "sleep", "adapter", "score_top_logprobs"}

    def __init__(self, config: EngineConfig) -> None:
        super().__init__(config)
        self._args = read_args(SimArgs, config)
        self.version = 0

    async def start(self) -> EngineInfo:
        name = self.config.tokenizer
        tokenizer = self._tokenizer = await asyncio.to_thread(load_tokenizer, name)
        self._letters = np.array([tokenizer.encode(letter)[-1] for letter in string.ascii_lowercase], np.int32)
        self._vocab_size = last_id(tokenizer) + 1 if isinstance(tokenizer, HuggingFaceTokenizer) else 256
        self._replies = [tokenizer.encode(reply + tokenizer.eos) for reply in self._args.replies]
        return EngineInfo(min(self.config.max_length or 32_768, _TABLE_SIZE), name, capabilities=self.capabilities)

    async def generate(self, request: Request, on_chunk: OnChunk | None = None) -> Tokens:
        reply, seconds = self._reply(request), self._args.seconds(request.seed)
        if request.offset:
            seconds *= len(reply) / (request.offset + len(reply))
        if on_chunk and seconds >= request.chunk_seconds:
            per_token = seconds / len(reply)
            size = max(request.chunk_tokens, math.ceil(request.chunk_seconds / per_token) if per_token else 0)
            for end in range(size, len(reply), size):
                await asyncio.sleep(size * per_token)
                seconds -= size * per_token
                on_chunk(reply[end - size : end])
        if seconds:
            await asyncio.sleep(seconds)
        return reply

    def _scripted(self, request: Request) -> Ids:
        """Return the one of `replies` that the seed picks, or the rest of the one that an interrupted reply began."""
        replies = self._replies
        if offset := request.offset:
            replies = [each[offset:] for each in replies if np.array_equal(each[:offset], request.prompt[-offset:])]
        return replies[request.seed % len(replies)]

    def _reply(self, request: Request) -> Tokens:
        ids, logprobs = expected(request.prompt, request.seed, request.sampling.max_tokens)
        ended = False
        if self._replies:
            reply = self._scripted(request)
            ids, ended = reply[: len(ids)], len(reply) <= len(ids)
        elif self.config.tokenizer:
            ids = self._letters[ids - ord("a")]
        if length := self._length_at_stop(request, ids):
            ids, ended = ids[:length], True
        tokens = Tokens(ids, logprobs[: len(ids)], "stop" if ended else "length", [(0, len(ids), self.version)])
        if count := request.sampling.top_logprobs:
            tokens.arrays[TOP_IDS], tokens.arrays[TOP_LOGPROBS] = self._likeliest(ids, tokens.logprobs, count)
        return tokens

    def _likeliest(self, ids: Ids, logprobs: Floats, count: int) -> tuple[Ids, Floats]:
        """Return a top-k in which each given token comes first, and the ids after it each take half of what is left."""
        ranks = np.arange(count, dtype=np.int32)
        with np.errstate(divide="ignore"):
            top = np.log(-np.expm1(logprobs))[:, None] - (ranks * math.log(2)).astype(np.float32)
        top[:, 0], top[:, self._vocab_size :] = logprobs, -np.inf
        return np.where(ranks, (ids[:, None] + ranks) % self._vocab_size, ids[:, None]), top

    def _length_at_stop(self, request: Request, ids: Ids) -> int | None:
        """Return the number of tokens up to the first stop token or the end of a stop string, if there is one."""
        stops, stop_ids = request.sampling.stop, stop_ids_of(request)
        if stops or stop_ids:
            reply: list[int] = []
            for token in ids.tolist():
                reply.append(token)
                if token in stop_ids or (stops and completes_stop(self._tokenizer, reply, stops)):
                    return len(reply)
        return None

    async def score(self, tokens: Ids, top_logprobs: int = 0, media: tuple[Media, ...] = ()) -> Floats | Scores:
        logprobs = _table()[1][tokens[1:] % _TABLE_SIZE]
        return Scores(logprobs, *self._likeliest(tokens[1:], logprobs, top_logprobs)) if top_logprobs else logprobs

    async def load(self, folder: Path, version: int) -> None:
        self.version = version

    async def load_adapter(self, folder: Path, version: int, in_flight: bool) -> None:
        self.version = version

    async def ping(self) -> None:
        """Return at once, since the event loop is this engine's only loop."""

    def cpu_seconds(self) -> float | None:
        return None
