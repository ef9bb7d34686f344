"""The task cache gives access to a source's tasks by row number, in constant memory.

Rows are read only as far as they are asked for, and stored in an anonymous temporary file. So a shuffle needs no memory
for them, and a second epoch parses nothing and cannot see a later edit.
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
from rollstream.wire.sharing.arrays import for_digest

_ENTRY = struct.Struct("<QI")
"""An index entry: the offset at which a row ends, and the digest of all rows up to and including it."""
_ENTRY_PAIR = struct.Struct("<QIQI")
_encode = msgspec.msgpack.Encoder(enc_hook=for_digest).encode


class TaskCache(Sequence[Task]):
    """A source's tasks as a sequence that is read lazily. Taking its length reads the whole source."""

    def __init__(self, reader: TaskReader, folder: Path) -> None:
        self.name, self._unread, self._mapper = reader.source.name, reader.encoded(), reader.mapper
        folder.mkdir(parents=True, exist_ok=True)
        self._data, self._index = (tempfile.TemporaryFile(dir=folder) for _ in range(2))  # noqa: SIM115
        self._index.write(_ENTRY.pack(0, 0))
        self._count = self._end = self._digest = 0
        self._complete = False
        self._failure: InputError | None = None

    @property
    def has_ids(self) -> bool:
        """Whether the rows read so far have ids of their own, and are not just numbered."""
        return "id" in self._mapper.used

    @property
    def mean_bytes(self) -> int:
        """The mean size of the tasks read so far."""
        return self._end // max(1, self._count)

    def read_up_to(self, count: int | None) -> int:
        """Read the first `count` rows, or all rows for None, and return how many of those exist."""
        if not self._complete and (count is None or count > self._count):
            for task, payload in islice(self._read(), count and count - self._count):
                # The digest leaves out the task's settings, which may change on resume.
                content = (task.id, task.messages, task.reference, task.data, *task.tools)
                self._digest = zlib.crc32(_encode(content), self._digest)
                self._count, self._end = self._count + 1, self._end + self._data.write(payload)
                self._index.write(_ENTRY.pack(self._end, self._digest))
            self._complete = count is None or count > self._count
            self._data.flush()
            self._index.flush()
        return self._count if count is None else min(count, self._count)

    def _read(self) -> Iterator[tuple[Task, bytes]]:
        """Yield the unread tasks. An error is raised again on each call, so that it never passes for the file's end."""
        if self._failure:
            raise self._failure
        try:
            while pair := next(self._unread, None):
                yield pair
        except InputError as error:
            self._failure = error
            raise

    def digest(self, count: int) -> int | None:
        """Return the digest of the first `count` rows, or None if there are fewer."""
        if self.read_up_to(count) < count:
            return None
        return _ENTRY.unpack(os.pread(self._index.fileno(), _ENTRY.size, count * _ENTRY.size))[1] if count else 0

    def __len__(self) -> int:
        return self.read_up_to(None)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[index] for index in range(len(self))[row]]
        row += len(self) if row < 0 else 0
        if row < 0 or self.read_up_to(row + 1) <= row:
            raise IndexError(f"{self.name} has no row {row}")
        start, _, end, _ = _ENTRY_PAIR.unpack(os.pread(self._index.fileno(), _ENTRY_PAIR.size, row * _ENTRY.size))
        return decode_task(os.pread(self._data.fileno(), end - start, start))

    def close(self) -> None:
        self._data.close()
        self._index.close()
