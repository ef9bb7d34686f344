"""The entries of a journal, and their stored form: batches, each a header and then MessagePack."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from rollstream.util import formats
from rollstream.wire.sharing import arrays
from rollstream.wire.tokens import Tokens

_HEADER = struct.Struct("<BQ")
"""A batch's format, and the size of the rest of it. Before format 3 turns had other keys, so they are sampled again."""


class Chunk(msgspec.Struct, array_like=True, gc=False, tag=0):
    """The next tokens of a reply. Its last chunk has a `finish_reason`."""

    key: bytes
    scope: bytes
    """The key of the step within which the call was made, or empty."""
    seed: int
    tokens: Tokens


class Began(msgspec.Struct, array_like=True, tag=1):
    """A step is about to run."""

    key: bytes
    scope: bytes
    once: bool


class Returned(msgspec.Struct, array_like=True, tag=2):
    """What a step or another call gave. A later result under the same key replaces it."""

    key: bytes
    scope: bytes
    value: bytes


class Cancelled(msgspec.Struct, array_like=True, tag=3):
    """The workflow itself cancelled a call, as `asyncio.wait_for` does, after this many seconds."""

    key: bytes
    scope: bytes
    seconds: float


Entry = Chunk | Began | Returned | Cancelled


class Totals(msgspec.Struct, omit_defaults=True):
    """What a journal knows of its sample over all attempts. Every batch has the latest."""

    furthest: int = 0
    """The most tokens and other results that any attempt has got through."""
    diverged: bool = False
    restarts: int = 0
    """How often the episode has started over because its steps could not be resumed."""


_encoder = msgspec.msgpack.Encoder(enc_hook=arrays.pack_inline)
_decoder: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(
    tuple[Totals, list[Entry]], ext_hook=arrays.view_inline, dec_hook=arrays.require_type
)


def encode_batch(totals: Totals, entries: Sequence[Entry]) -> bytes:
    body = _encoder.encode((totals, entries))
    return _HEADER.pack(formats.EPISODE_JOURNAL.version, len(body)) + body


def decode_batches(data: bytes) -> Iterator[tuple[Totals, list[Entry]]]:
    """Decode consecutive batches. Their arrays are read-only views of `data`."""
    rest = memoryview(data)
    while rest:
        version, size = _HEADER.unpack_from(rest)
        formats.EPISODE_JOURNAL.check(version, "a sample's journal")
        yield _decoder.decode(rest[_HEADER.size :][:size])
        rest = rest[_HEADER.size + size :]
