"""Writes, reads and deletes blobs. No command carries more than a few pieces, so other work goes on in between.

A blob is written once, under a random id, and has at most one owner. The invariants:

- A blob starts unowned, and expires unless its writer keeps renewing it. So a killed writer leaves nothing for long.
- The script that stores a reference takes the blob over, and only if every piece is there. If one is not, as after a
  failover, it changes nothing and the writer starts again.
- The script that drops a reference leaves the blob unowned and expired. Only `collect` deletes pieces.
- An owner may revise its blob: one script replaces a few pieces and gives it a new id. The old id is then gone, so no
  reader gets pieces of both.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager

import numpy as np

from rollstream.store.blobs.reference import INLINE_BYTES, SCRIPT_BYTES, Reference
from rollstream.store.client import RedisClient
from rollstream.store.keys import Key
from rollstream.util.aio import cancel
from rollstream.wire.codec import Payload, new_buffer

EXPIRY = 30.0
"""Seconds after its last renewal at which an unowned blob may be deleted."""
_PIECES_PER_COMMAND = SCRIPT_BYTES // INLINE_BYTES
_COLLECTED_AT_ONCE = 16
_INCOMPLETE = -1


class BlobGoneError(Exception):
    """A blob was deleted after its reference had been read, since its task had ended or its group was archived."""


class Blobs:
    """One run's blobs."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client

    @asynccontextmanager
    async def staged(self, payload: Payload, seq: int, inline: int = INLINE_BYTES) -> AsyncIterator[Payload]:
        """Give a payload of up to `inline` bytes as it is. Write a larger one as a blob, and give its reference.

        The blob lasts until the block ends, unless a script has taken it over by then.
        """
        if len(payload) <= inline:
            yield payload
            return
        reference = _new_reference(seq, payload)
        renewal = asyncio.create_task(self._renew(reference))
        try:
            await self._write(reference, memoryview(payload))
            yield reference.encode()
        finally:
            await cancel(renewal)
        await self._client.run("blobs/expire", {"id": reference.id})

    async def _write(self, reference: Reference, data: memoryview) -> None:
        key = self._client.key(Key.BLOB, reference.id)
        for starts in _batches(reference):
            args = {"id": reference.id, "starts": list(starts), "seconds": EXPIRY}
            await self._client.run("blobs/write", args, [data[start : start + INLINE_BYTES] for start in starts], [key])

    async def _renew(self, reference: Reference) -> None:
        while True:
            await asyncio.sleep(EXPIRY / 6)
            await self._client.run("blobs/expire", {"id": reference.id, "seconds": EXPIRY})

    async def run_with(self, script: str, args: object, payloads: Sequence[tuple[Payload, int, int]]) -> list[int]:
        """Run a script that stores payloads and has a number to return for each, and return those numbers.

        Each payload comes with the other arguments of `staged`. The script is repeated for as long as it finds a blob
        incomplete.
        """
        if all(len(payload) <= inline for payload, _, inline in payloads):
            return list(await self._client.run(script, args, [payload for payload, _, _ in payloads]))
        while True:
            async with AsyncExitStack() as stack:
                values = [await stack.enter_async_context(self.staged(*payload)) for payload in payloads]
                reply = await self._client.run(script, args, values)
            if reply != _INCOMPLETE:
                return list(reply)

    async def run_with_revision(
        self, script: str, args: dict[str, object], payload: Payload, base: Reference, base_data: Payload
    ) -> list[int] | None:
        """Run a script that stores one payload by revising the blob `base`, and return what `run_with` would.

        It returns None, and has changed nothing, if the payload differs too much or the script finds no such blob.
        """
        if len(payload) != base.size or not (starts := await asyncio.to_thread(_changes, base, base_data, payload)):
            return None
        # The blob stays counted under the number that it was written with, although a retry gives its task another.
        reference, data = _new_reference(base.seq, payload), memoryview(payload)
        values: list[Payload] = [reference.encode(), *(data[start : start + INLINE_BYTES] for start in starts)]
        keys = [self._client.key(Key.BLOB, each.id) for each in (base, reference)]
        revision = {"base": base.encode().decode(), "starts": starts}
        reply = await self._client.run(script, args | {"revision": revision}, values, keys)
        return None if reply == _INCOMPLETE else list(reply)

    async def pieces(self, reference: Reference) -> AsyncIterator[bytes]:
        """Yield a blob's pieces in order. Raises BlobGoneError if it has been deleted."""
        key = self._client.key(Key.BLOB, reference.id)
        for starts in _batches(reference):
            for piece in await self._client.call("HMGET", key, *starts):
                if piece is None:
                    raise BlobGoneError(reference.id)
                yield piece

    async def resolve(self, payload: Payload) -> Payload:
        """Return the blob that a payload refers to, or else the payload. Raises BlobGoneError."""
        if not (reference := Reference.parse(payload)):
            return payload
        data, start = new_buffer(reference.size), 0
        async for piece in self.pieces(reference):
            data[start : start + len(piece)] = piece
            start += len(piece)
        return data[:start].toreadonly()

    async def collect(self) -> None:
        """Delete the unowned blobs that have expired."""
        while ids := await self._client.run("blobs/expired", {"count": _COLLECTED_AT_ONCE}):
            names = [blob_id.decode() for blob_id in ids]
            keys = [self._client.key(Key.BLOB, name) for name in names]
            await self._client.run("blobs/delete", {"ids": names}, more_keys=keys)


def _new_reference(seq: int, payload: Payload) -> Reference:
    return Reference(f"{seq}-{secrets.token_hex(8)}", len(payload))


def _changes(base: Reference, old: Payload, new: Payload) -> list[int] | None:
    """Return the first piece and all others that differ, or None if they are more than one command may carry."""
    starts, one, other = [0], np.frombuffer(old, np.uint8), np.frombuffer(new, np.uint8)
    for start in base.pieces[1:]:
        if not np.array_equal(one[start : start + INLINE_BYTES], other[start : start + INLINE_BYTES]):
            starts.append(start)
            if len(starts) > _PIECES_PER_COMMAND:
                return None
    return starts


def _batches(reference: Reference) -> list[range]:
    """Split a blob's pieces into those of each command."""
    pieces = reference.pieces
    return [pieces[first : first + _PIECES_PER_COMMAND] for first in range(0, len(pieces), _PIECES_PER_COMMAND)]
