"""Stores arrays: small ones inside the MessagePack, and large or overlapping ones in a table that follows it.

Either kind is a MessagePack extension. An inline array's code names its type, and its data is the little-endian buffer.
The other kind's data is a range of rows of an entry in the table. So an array that is a prefix of a longer one costs
nothing to store, and is read as a view of it. An entry that branches off another stores only its own rows, and is the
one thing that reading has to copy.

Media are extensions too. In a group each distinct one is an entry of the table, however many messages have it.
"""

import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.msgpack import Ext
from numpy.typing import NDArray

from rollstream.wire.experience import Experience
from rollstream.wire.media import Media, image, is_image

Array = NDArray[Any]

_TYPES = [np.dtype(name) for name in ("<i4", "<f4", "?", "<i8", "<f8", "<f2", "u1", "<i2", "i1")]
_CODES = {dtype: code for code, dtype in enumerate(_TYPES)}
# This is added to the code of an array that is not flat. Such an array's data starts with its rank and shape as uint32.
_SHAPED = 64
_IN_TABLE = 127
# The data of these is the kind and a zero byte, and then the file or its range in the table.
_MEDIA, _MEDIA_IN_TABLE = 125, 126
_RANGE = struct.Struct("<IQQ")
ALIGNMENT = 8
_INLINE_BYTES = 1 << 20
"""How many bytes of a group's arrays may be inline. Encoding copies those twice."""
_BLOCK_BYTES = 1 << 20
_LEAST_SHARE = 16
"""A branch refers to its prefix only if that is at least this part of it, since reading then has to copy the branch."""


class Rows(NamedTuple):
    """The rows from `start` up to `stop` of an entry in the table."""

    entry: int
    start: int
    stop: int


class StoredArray(msgspec.Struct, array_like=True, omit_defaults=True):
    """An entry in the table: any rows of an earlier entry, followed by its own, of this shape, at `offset`."""

    code: int
    shape: tuple[int, ...]
    offset: int
    prefix: Rows | None = None


def pack_inline(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        if isinstance(value, np.generic):
            return value.item()
        if is_image(value):
            media = _as_media(value)
            return Ext(_MEDIA, b"%b\0%b" % (media.kind.encode(), media.data))
        raise TypeError(f"a {type(value).__name__} cannot be stored; use numbers, text, lists, dicts or numpy arrays")
    code = _CODES.get(value.dtype)
    if code is None:
        raise TypeError(f"an array of {value.dtype} cannot be stored")
    if value.ndim == 1:
        return Ext(code, np.ascontiguousarray(value))  # type: ignore[arg-type]
    return Ext(code + _SHAPED, np.array([value.ndim, *value.shape], "<u4").tobytes() + value.tobytes())


def as_json(value: Array | Media) -> Any:
    """Return what JSON has for a decoded value that it lacks. This is the encoder's hook."""
    return value.data_url if isinstance(value, Media) else value.tolist()


def for_digest(value: object) -> str:
    """Return what stands in a digest for a value that MessagePack lacks. An image counts by its content."""
    return value.digest if isinstance(value, Media) else repr(value)


def _as_media(value: Any) -> Media:
    return value if isinstance(value, Media) else image(value)


def require_type(expected: type, value: Any) -> Any:
    """Check that an extension gave the array or the media that a field is for. This is the decoder's hook."""
    if not isinstance(value, Media if expected is Media else np.ndarray):
        raise TypeError("expected media" if expected is Media else "expected an array")
    return value


def view_inline(code: int, data: memoryview) -> Any:
    if code < _SHAPED:
        return np.frombuffer(data, _TYPES[code])
    if code == _MEDIA:
        kind, _, file = bytes(data).partition(b"\0")
        return Media(kind.decode(), file)
    rank = int.from_bytes(data[:4], "little")
    shape = np.frombuffer(data, "<u4", rank, 4)
    return np.frombuffer(data[4 + 4 * rank :], _TYPES[code - _SHAPED]).reshape(shape)


@dataclass(slots=True)
class _Sequence:
    """An array in the radix tree of those that are stored."""

    array: Array
    rows: Rows
    branches: "dict[tuple[int, bytes], _Sequence]" = field(default_factory=dict)
    """The arrays that begin like this one, by the position and the first bytes of the row at which they differ."""


class ArrayWriter:
    """Collects the table of one group's arrays, copying none of them until `write`."""

    def __init__(self) -> None:
        self.table: list[StoredArray] = []
        self.size = 0
        """The bytes that `write` fills."""
        self._own_rows: list[Array] = []
        self._inline = 0
        self._placed: dict[int, tuple[Rows, Array]] = {}
        """Where each array is, by its `id`. The array is kept so that no other gets that id."""
        self._roots: dict[object, _Sequence] = {}
        self.media: dict[Media, Rows] = {}
        """Where each distinct one of the group's media is."""

    def pack(self, value: Any) -> Any:
        """Return what MessagePack stores for a value that it does not know. This is the encoder's hook."""
        if not isinstance(value, np.ndarray):
            return self._pack_media(_as_media(value)) if is_image(value) else pack_inline(value)
        if not (placed := self._placed and self._placed.get(id(value))):
            self._inline += value.nbytes
            if self._inline <= _INLINE_BYTES or not _fits_table(value):
                return pack_inline(value)
            placed = self._placed[id(value)] = self._append(value), value
        return Ext(_IN_TABLE, _RANGE.pack(*placed[0]))

    def _pack_media(self, media: Media) -> Ext:
        if media not in self.media:
            self.media[media] = self._append(np.frombuffer(media.data, np.uint8))
        return Ext(_MEDIA_IN_TABLE, b"%b\0%b" % (media.kind.encode(), _RANGE.pack(*self.media[media])))

    def share(self, experiences: Sequence[Experience]) -> None:
        """Find the prefixes that the experiences' arrays have in common. All but the first may have empty prompts."""
        if not _may_overlap(experiences):
            return
        # The longest go first, so that the others are ranges of them.
        prompts = _longest_first(experience.prompt_ids for experience in experiences)
        nodes = {id(prompt): self._place(prompt) for prompt in prompts}
        for experience in sorted(experiences, key=lambda experience: -len(experience.response_ids)):
            prompt = experience.prompt_ids if len(experience.prompt_ids) else experiences[0].prompt_ids
            if len(experience.response_ids):  # A later turn's prompt has this response right after this prompt.
                self._place(experience.response_ids, (nodes[id(prompt)], len(prompt)))
        others = ((e.logprobs, e.mask, *e.arrays.values(), *e.input_arrays.values()) for e in experiences)
        for array in _longest_first(chain.from_iterable(others)):
            self._place(array)

    def write(self, target: memoryview) -> None:
        """Copy the entries' own rows into `size` bytes."""
        for entry, rows in zip(self.table, self._own_rows, strict=True):
            np.copyto(_view(entry, target), rows)

    def _place(self, array: Array, other_start: tuple[_Sequence, int] | None = None) -> _Sequence:
        """Store what is new in an array, and return a node that starts with it.

        `other_start` is a node and a position in it at which the array may be found too.
        """
        kind = (array.dtype, array.shape[1:], _first_bytes(array, 0))
        node, length = _follow(root, 0, array) if (root := self._roots.get(kind)) else (None, 0)
        known = _within(node, 0, length) if node else None
        if node and known and length == len(array):
            self._placed[id(array)] = known, array
            return node
        if other_start:
            other, other_length = _follow(*other_start, array)
            if other_length > length:
                known = _within(other, other_start[1], other_length)
        shared = known.stop - known.start if known else 0
        if not known or shared < len(array):
            known = self._append(array, known if shared * _LEAST_SHARE >= len(array) else None)
        new = _Sequence(array, known)
        if node:
            node.branches[length, _first_bytes(array, length)] = new
        else:
            self._roots[kind] = new
        self._placed[id(array)] = known, array
        return new

    def _append(self, array: Array, prefix: Rows | None = None) -> Rows:
        own = array[prefix.stop - prefix.start :] if prefix else array
        offset = self.size + -self.size % ALIGNMENT
        self.table.append(StoredArray(_CODES[array.dtype], own.shape, offset, prefix))
        self._own_rows.append(own)
        self.size = offset + own.nbytes
        return Rows(len(self.table) - 1, 0, len(array))


class ArrayReader:
    """Gives the arrays of one group as read-only views."""

    def __init__(self, table: Sequence[StoredArray], data: memoryview) -> None:
        self._entries: list[Array] = []
        self._media: dict[bytes, Media] = {}
        for entry in table:
            array = _view(entry, data)
            if entry.prefix:
                array = np.concatenate((self._rows(*entry.prefix), array))
                array.flags.writeable = False
            self._entries.append(array)

    def view(self, code: int, data: memoryview) -> Any:
        """Return the array or the media that an extension stands for. This is the decoder's hook."""
        if code == _MEDIA_IN_TABLE:
            if (key := bytes(data)) not in self._media:
                kind, _, rows = key.partition(b"\0")
                self._media[key] = Media(kind.decode(), self._rows(*_RANGE.unpack(rows)).tobytes())
            return self._media[key]
        return self._rows(*_RANGE.unpack(data)) if code == _IN_TABLE else view_inline(code, data)

    def _rows(self, entry: int, start: int, stop: int) -> Array:
        array = self._entries[entry]
        if not 0 <= start <= stop <= len(array):
            raise ValueError(f"an array of {len(array)} rows has no rows {start}..{stop}")
        return array[start:stop]


def copied_bytes(table: Sequence[StoredArray]) -> int:
    """Return the size of the entries that reading has to copy, which are those that branch off another."""
    return sum(
        (entry.shape[0] + entry.prefix.stop - entry.prefix.start)
        * math.prod(entry.shape[1:])
        * _TYPES[entry.code].itemsize
        for entry in table
        if entry.prefix
    )


def _view(entry: StoredArray, data: memoryview) -> Array:
    return np.frombuffer(data, _TYPES[entry.code], math.prod(entry.shape), entry.offset).reshape(entry.shape)


def _fits_table(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.ndim > 0 and value.size > 0 and value.dtype in _CODES


def _longest_first(values: Iterable[Any]) -> list[Array]:
    return sorted(filter(_fits_table, values), key=len, reverse=True)


def _may_overlap(experiences: Sequence[Experience]) -> bool:
    """Return False for the usual group, of one prompt and unrelated responses, which is not worth a search."""
    heads = set()
    for index, experience in enumerate(experiences):
        if index and (len(experience.prompt_ids) or experience.input_arrays):
            return True
        # Responses with 64 tokens in common agree on these three, and others rarely do.
        if len(ids := experience.response_ids) >= 64:
            if (head := (ids.item(21), ids.item(42), ids.item(63))) in heads:
                return True
            heads.add(head)
    return False


def _within(node: _Sequence, start: int, length: int) -> Rows:
    entry, first, _ = node.rows
    return Rows(entry, first + start, first + start + length)


def _first_bytes(array: Array, row: int) -> bytes:
    return array[row : row + 1].flat[:64].tobytes()


def _follow(node: _Sequence, start: int, array: Array) -> tuple[_Sequence, int]:
    """Return the node at or below this one that has the most of the array's first rows from `start`, and how many."""
    length = 0
    while True:
        length += common_length(node.array[start + length :], array[length:])
        branch = node.branches.get((start + length, _first_bytes(array, length))) if length < len(array) else None
        if not branch:
            return node, length
        node = branch


def common_length(one: Array, other: Array) -> int:
    """Return how many first rows two arrays of one type and row shape have in common.

    Rows are compared bit for bit, since NaN equals nothing and -0.0 equals 0.0, and in blocks, to need little memory.
    """
    length = min(len(one), len(other))
    if not length or (one.ctypes.data == other.ctypes.data and one.strides == other.strides):
        return length
    rows = _BLOCK_BYTES // one[:1].nbytes
    if not rows:
        return next((row for row in range(length) if common_length(one[row], other[row]) < one.shape[1]), length)
    bits = f"u{one.itemsize}"
    for start in range(0, length, rows):
        block = slice(start, min(start + rows, length))
        differs = (one[block].view(bits) != other[block].view(bits)).reshape(-1)
        if differs[first := int(differs.argmax())]:
            return start + first // math.prod(one.shape[1:])
    return length
