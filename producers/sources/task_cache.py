"""A source's tasks by row number, in flat memory.

Rows are read only as far as they are asked for, and put in a nameless temporary file. So a shuffle needs no memory for
them, and a second epoch parses nothing and cannot see a later edit.
"""

import os
import struct
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from rollstream.errors import InputError
from rollstream.producers.sources.reader import TaskReader
from rollstream.wire import Task, decode_task

_ENTRY = struct.Struct("<QI")  # Where a row ends, and the digest of all rows up to there.
_ENTRIES = struct.Struct("<QIQI")
_encode = msgspec.msgpack.Encoder(enc_hook=repr).encode


class TaskCache(Sequence[Task]):
    def __init__(self, reader: TaskReader, folder: Path) -> None:
        self.name, self._unread = reader.source.name, reader.encoded()
        folder.mkdir(parents=True, exist_ok=True)
        self._data, self._index = (tempfile.TemporaryFile(dir=folder) for _ in range(2))  # noqa: SIM115
        self._index.write(_ENTRY.pack(0, 0))
        self._count = self._end = self._digest = 0
        self._whole = False
        self._failure: InputError | None = None

    def reach(self, count: int | None) -> int:
        """Read until there are `count` rows, or to the end. Returns how many of them there are."""
        if not self._whole and (count is None or count > self._count):
            for task, payload in islice(self._read(), count and count - self._count):
                # Without the settings, which may change on resume.
                self._digest = zlib.crc32(_encode((task.id, task.messages, task.reference, task.data)), self._digest)
                self._count, self._end = self._count + 1, self._end + self._data.write(payload)
                self._index.write(_ENTRY.pack(self._end, self._digest))
            self._whole = count is None or count > self._count
            self._data.flush()
            self._index.flush()
        return self._count if count is None else min(count, self._count)

    def _read(self) -> Iterator[tuple[Task, bytes]]:
        """A reader that has failed is spent, which must never pass for the end of the file."""
        if self._failure:
            raise self._failure
        try:
            while pair := next(self._unread, None):
                yield pair
        except InputError as error:
            self._failure = error
            raise

    def digest(self, count: int) -> int | None:
        """Of the first `count` rows; None where there are fewer."""
        if self.reach(count) < count:
            return None
        return _ENTRY.unpack(os.pread(self._index.fileno(), _ENTRY.size, count * _ENTRY.size))[1] if count else 0

    def __len__(self) -> int:
        return self.reach(None)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[index] for index in range(len(self))[row]]
        row += len(self) if row < 0 else 0
        if row < 0 or self.reach(row + 1) <= row:
            raise IndexError(f"{self.name} has no row {row}")
        start, _, end, _ = _ENTRIES.unpack(os.pread(self._index.fileno(), _ENTRIES.size, row * _ENTRY.size))
        return decode_task(os.pread(self._data.fileno(), end - start, start))

    def close(self) -> None:
        self._data.close()
        self._index.close()
