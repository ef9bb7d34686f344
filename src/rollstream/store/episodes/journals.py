"""The journals of running samples, as bytes in Redis. `episodes/journal/` says what is in them.

- Fenced: only the holder of a sample's current lease reads or writes its journal.
- A prefix: a journal is a sequence of numbered batches, each stored whole or not at all. A batch that is sent again
  changes nothing, and one that would leave a gap, after Redis has rolled back, is refused.
- One episode: a write under a higher `episode` number replaces the journal. That is how a sample starts over.
- Deleted by the script that commits the sample or ends its task, and until then counted in `episode_bytes`.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import msgspec

from rollstream.errors import FencedError
from rollstream.store.blobs.reference import INLINE_BYTES, SCRIPT_BYTES
from rollstream.store.client import RedisClient
from rollstream.wire.leases import Lease

WriteCode = Literal["ok", "fenced", "gap"]


class JournalWrite(msgspec.Struct, omit_defaults=True):
    """What Redis must know of one batch for a sample's journal."""

    seq: int
    index: int
    token: str
    sample: int
    episode: int
    batch: int
    """The batch's number within the episode, from 1."""
    pieces: int = 0
    whole: bool = False
    """Whether the batch has all the journal's entries, and replaces the earlier batches."""
    versions: list[int] = []
    """The versions of the weights that have sampled the episode's turns, for the staleness bound."""
    cleanup: str | None = None
    """The name under which the episode's clean-up becomes due when it ends."""


class StoredJournal(NamedTuple):
    """A journal as Redis has it. A sample that has none has no batches."""

    origin: str
    """The token of the first lease of the sample's slice."""
    episode: int
    batches: int
    data: bytes


class Journals:
    """A run's journals."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client

    async def append(self, batches: Sequence[tuple[JournalWrite, bytes]]) -> list[WriteCode]:
        """Store each batch, and return what became of it."""
        pieces: list[memoryview] = []
        for write, data in batches:
            starts = range(0, len(data), INLINE_BYTES)
            pieces += [memoryview(data)[start : start + INLINE_BYTES] for start in starts]
            write.pieces = len(starts)
        codes = await self._client.run("episodes/append", {"writes": [write for write, _ in batches]}, pieces)
        return [code.decode() for code in codes]

    async def read(self, lease: Lease, sample: int) -> StoredJournal:
        """Return a sample's journal. Raises FencedError unless the lease is current."""
        args = {"seq": lease.seq, "index": lease.index, "token": lease.token, "sample": sample, "bytes": SCRIPT_BYTES}
        pieces: list[bytes] = []
        guard = self._client.rollback_guard()
        while True:
            code, *found = await self._client.run("episodes/read", args | {"after": len(pieces)})
            if code == b"fenced":
                raise FencedError("this attempt has lost its lease")
            origin, episode, batches, count, page = found
            pieces += page
            if guard.tripped:
                pieces, guard = [], self._client.rollback_guard()
            elif len(pieces) >= count:
                return StoredJournal(origin.decode(), episode, batches, b"".join(pieces))
