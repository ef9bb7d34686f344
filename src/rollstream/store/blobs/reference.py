"""The reference that stands in for a large payload in every script and stream."""

import re
from typing import NamedTuple

from rollstream.wire.codec import Payload

INLINE_BYTES = (512 << 10) - 64
"""The most bytes that travel as one value: a payload that is not a blob, or one piece of a blob.

It is below the lowest `proto-max-bulk-len` that Redis can have. With Redis's header, it just fills one of jemalloc's
size classes.
"""
SCRIPT_BYTES = 4 << 20
"""The bytes of payloads that one script is given, which keep Redis busy for some milliseconds."""

_REFERENCE = re.compile(rb"R(\d+-[0-9a-f]+):(\d+)")


class Reference(NamedTuple):
    """A blob's id and size. The id is the `seq` of the blob's task, a dash and a random number."""

    id: str
    size: int

    @staticmethod
    def parse(payload: Payload) -> "Reference | None":
        """Return the reference that a payload is, or None if it is an encoded group. `lib/blobs.lua` does the same."""
        match = _REFERENCE.fullmatch(payload)
        return match and Reference(match[1].decode(), int(match[2]))

    def encode(self) -> bytes:
        return f"R{self.id}:{self.size}".encode()

    @property
    def seq(self) -> int:
        return int(self.id.partition("-")[0])

    @property
    def pieces(self) -> range:
        """The names of the blob's pieces, each of which is the byte at which the piece starts."""
        return range(0, self.size, INLINE_BYTES)


def size_of(payload: Payload) -> int:
    """Return the size of a payload, or of the blob that it refers to."""
    return reference.size if (reference := Reference.parse(payload)) else len(payload)
