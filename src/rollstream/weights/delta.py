"""Deltas between two checkpoints whose files have the same names and sizes.

A delta is the XOR of the two, block by block, under zstd. It is exact in any dtype, and what did not change is zeros,
which compress to almost nothing. Each block has the checksum of its new bytes, so a damaged delta and a wrong base are
both found.
"""

import os
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollstream.errors import FormatError
from rollstream.util import formats

T = TypeVar("T")
R = TypeVar("R")

_MANIFEST, _DATA = "delta.json", "delta.bin"
_BLOCK_BYTES = 4 << 20
_THREADS = min(8, os.cpu_count() or 1)


class _Block(NamedTuple):
    """A range of one of the checkpoint's files."""

    file: str
    start: int
    size: int


class _Patch(NamedTuple):
    """Where `delta.bin` has the compressed XOR of a block, and the CRC-32 of the block's new bytes."""

    start: int
    size: int
    crc: int


class _Versioned(msgspec.Struct):
    format: int


class _Manifest(_Versioned):
    blocks: list[_Block]
    patches: list[_Patch]


def sizes(folder: Path) -> dict[str, int]:
    """Return the size of each file in a folder."""
    return {path.name: path.stat().st_size for path in sorted(folder.iterdir())}


def write_delta(old: Path, new: Path, folder: Path) -> None:
    """Write into `folder` the delta from the checkpoint `old` to `new`, which have the same `sizes`."""
    import pyarrow

    def encode(block: _Block) -> tuple[bytes, int]:
        now, difference = _read(new, *block), _read(old, *block)
        difference ^= now
        return pyarrow.Codec("zstd", 1).compress(difference, asbytes=True), zlib.crc32(now.data)

    blocks, patches = _blocks(new), []
    with (folder / _DATA).open("wb") as file:
        for data, crc in _in_parallel(encode, blocks):
            patches.append(_Patch(file.tell(), len(data), crc))
            file.write(data)
    (folder / _MANIFEST).write_bytes(msgspec.json.encode(_Manifest(formats.WEIGHT_DELTA.version, blocks, patches)))


def apply_deltas(base: Path, deltas: Sequence[Path], folder: Path) -> None:
    """Write into `folder` the checkpoint that results from `base` and each of the deltas in turn."""
    import pyarrow

    manifests = [_read_manifest(delta) for delta in deltas]
    blocks = manifests[-1].blocks
    if any(manifest.blocks != blocks for manifest in manifests) or {b.file for b in blocks} != sizes(base).keys():
        raise _damaged(f"the delta {deltas[-1].name}", "it is for other files than those of its base")

    def decode(number: int) -> NDArray[np.uint8]:
        data = _read(base, *blocks[number])
        for delta, manifest in zip(deltas, manifests, strict=True):
            start, size, crc = manifest.patches[number]
            try:
                data ^= np.frombuffer(pyarrow.decompress(_read(delta, _DATA, start, size), len(data), "zstd"), np.uint8)
            except OSError as error:
                raise _damaged(f"the delta {delta.name}", error) from None
            if zlib.crc32(data.data) != crc:
                raise _damaged(f"the delta {delta.name} or its base", "a checksum does not match")
        return data

    for block, data in zip(blocks, _in_parallel(decode, range(len(blocks))), strict=True):
        with (folder / block.file).open("ab") as file:
            file.write(data.data)


def _blocks(folder: Path) -> list[_Block]:
    return [
        _Block(file, start, min(_BLOCK_BYTES, size - start))
        for file, size in sizes(folder).items()
        for start in range(0, size, _BLOCK_BYTES)
    ]


def _read_manifest(delta: Path) -> _Manifest:
    try:
        text = (delta / _MANIFEST).read_bytes()
        formats.WEIGHT_DELTA.check(msgspec.json.decode(text, type=_Versioned).format, f"the delta {delta.name}")
        return msgspec.json.decode(text, type=_Manifest)
    except (OSError, msgspec.DecodeError) as error:
        raise _damaged(f"the delta {delta.name}", error) from None


def _read(folder: Path, file: str, start: int, size: int) -> NDArray[np.uint8]:
    data = np.fromfile(folder / file, np.uint8, size, offset=start)
    if len(data) < size:
        raise _damaged(folder / file, "it is cut short")
    return data


def _damaged(what: object, cause: object) -> FormatError:
    return FormatError(f"{what} is damaged: {cause}. Publish again, which sends the weights in full")


def _in_parallel(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Yield the results in order. Unlike `Executor.map`, this runs only a few items ahead, which bounds the memory."""
    with ThreadPoolExecutor(_THREADS) as pool:
        running: deque[Future[R]] = deque()
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > 2 * _THREADS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
