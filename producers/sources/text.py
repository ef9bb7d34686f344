"""Opens a task file as a stream of text, gzipped or not, and notices if the file changes while it is read."""

import gzip
import io
import os
import stat
from collections.abc import Iterator
from typing import IO, Any

from rollstream.errors import InputError
from rollstream.producers.sources.record import UnreadableError
from rollstream.util.text import EncodingError, read_lines


class ChangedError(InputError):
    """A file was written to while it was being read."""


class _UnchangingFile(io.RawIOBase):
    """A file that raises once it has changed, rather than give half of one version and half of another."""

    def __init__(self, file: io.FileIO) -> None:
        self._file, self._opened = file, os.fstat(file.fileno())

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        count, was, now = self._file.readinto(buffer), self._opened, os.fstat(self._file.fileno())
        if stat.S_ISREG(was.st_mode) and (now.st_size, now.st_mtime_ns) != (was.st_size, was.st_mtime_ns):
            raise ChangedError(f"{self._file.name} changed while it was being read")
        return count


def unpacked(file: io.FileIO) -> tuple[IO[bytes], bytes]:
    """Return the file's bytes as a stream, with any gzip undone, and the first few of them."""
    stream: Any = io.BufferedReader(_UnchangingFile(file), 1 << 16)
    if stream.peek(2).startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=stream)
    return stream, stream.peek(8)[:8]


def pieces(stream: IO[bytes], head: bytes, encoding: str | None, name: str) -> Iterator[str]:
    """Yield the stream's lines, a long one in several pieces. Only a line's last piece ends in a newline."""
    try:
        yield from read_lines(stream, head, name, encoding)
    except EncodingError as error:
        raise UnreadableError(f"{error}: save it as UTF-8, or set `encoding`", error.line) from None
