"""Long replies in chunks: when an engine sends the next, and how a reply goes on from those that have arrived."""

import time
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from rollstream.engines.protocol import Request
from rollstream.util.seeds import derive
from rollstream.wire.tokens import Tokens

CHUNK_SECONDS = 0.5
"""How often runners ask for a chunk. A crash loses up to this much of a reply, and a shorter reply is one message."""
STREAM_SECONDS = 0.1
"""How often they ask for a chunk of a reply that an agent reads as it is written."""


class ChunkTimer:
    """Tells an engine when a request's next chunk is due."""

    __slots__ = ("_due", "_request")

    def __init__(self, request: Request) -> None:
        self._request, self._due = request, time.monotonic() + request.chunk_seconds

    def take(self, unsent: int) -> bool:
        """Return whether to send this many unsent tokens now. If so, the wait for the next chunk begins."""
        if unsent < self._request.chunk_tokens or (now := time.monotonic()) < self._due:
            return False
        self._due = now + self._request.chunk_seconds
        return True


class PartialReply:
    """A request, with the chunks of its reply that have arrived, from however many engines."""

    __slots__ = ("_chunks", "_on_chunk", "length", "request", "resumed")

    def __init__(
        self, request: Request, chunks: Sequence[Tokens] = (), on_chunk: Callable[[Tokens], None] | None = None
    ) -> None:
        """`chunks` are the reply's start, if it has one. `on_chunk` gets each further chunk, and must not raise."""
        self.request, self._chunks, self._on_chunk = request, list(chunks), on_chunk
        self.length = sum(map(len, chunks)) if chunks else 0
        self.resumed = 0
        """How many tokens the reply had when it last went on in another request."""

    def add(self, chunk: Tokens) -> None:
        self._chunks.append(chunk)
        self.length += len(chunk.ids)
        if self._on_chunk:
            self._on_chunk(chunk)

    def remaining(self) -> Request:
        """Return the request for the rest of the reply.

        Its distribution is the same as that of an unbroken reply, since a repetition penalty covers the prompt too. Its
        seed is new, or the rest would reuse the random numbers of the start. A stop string that straddles the break is
        found when the whole reply is recorded.
        """
        request = self.request
        if not self.length:
            return request
        self.resumed = self.length
        return msgspec.structs.replace(
            request,
            prompt=np.concatenate([request.prompt, *(chunk.ids for chunk in self._chunks)]),
            sampling=msgspec.structs.replace(request.sampling, max_tokens=request.sampling.max_tokens - self.length),
            seed=derive(request.seed, self.length),
            offset=self.length,
            input_start=len(request.prompt) + self.length - 1,
        )

    def joined(self) -> Tokens:
        return Tokens.join(self._chunks)
