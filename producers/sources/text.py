"""Text as people save it: gzipped or not, in any usual encoding, with any line ends."""

import gzip
import io
import json
import logging
import os
import re
import stat
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from rollstream.errors import InputError
from rollstream.producers.sources.record import UnreadableError

log = logging.getLogger(__name__)

PIECE = 1 << 20
_UNDECODED = re.compile("[\udc80-\udcff]")
_NAME_IT = "save it as UTF-8, or set `encoding`"


class ChangedError(InputError):
    """A file was written to while it was being read."""


class _Steady(io.RawIOBase):
    """A file that raises, rather than give half of one version and half of another."""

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
    """The file's bytes, without any gzip, and the first few of them."""
    stream: Any = io.BufferedReader(_Steady(file), 1 << 16)
    if stream.peek(2).startswith(b"\x1f\x8b"):
        stream = gzip.GzipFile(fileobj=stream)
    return stream, stream.peek(8)[:8]


def pieces(stream: IO[bytes], head: bytes, encoding: str | None, name: str) -> Iterator[str]:
    """Lines that end in a newline, but for the last. One longer than PIECE comes in parts, so memory stays flat."""
    chosen = encoding or json.detect_encoding(head)
    # Undecodable bytes are let through at first, so that the message can name their line.
    text = io.TextIOWrapper(stream, chosen, errors="surrogateescape")
    may_be_windows, windows, line = not encoding and chosen == "utf-8", False, 1
    try:
        for piece in iter(partial(text.readline, PIECE), ""):
            if not piece.isascii():
                if not windows and not _UNDECODED.search(piece):
                    may_be_windows, piece = False, piece.removeprefix("\ufeff")
                elif may_be_windows and (decoded := _as_windows(piece)):
                    if not windows:
                        log.warning(
                            "%s is not UTF-8, so it is read as Windows-1252; if it is not, set `encoding`", name
                        )
                    windows, piece = True, decoded
                else:
                    expected = "Windows-1252, as the lines above are" if windows else chosen.upper()
                    raise UnreadableError(f"this text is not {expected}: {_NAME_IT}", line)
            yield piece
            line += piece.endswith("\n")
    except UnicodeError:
        raise UnreadableError(f"the text from here on is not all {chosen.upper()}: {_NAME_IT}", line) from None


def _as_windows(piece: str) -> str | None:
    """None where that would be a wild guess: it is UTF-8, or has whole words of high bytes, as other scripts do."""
    data = piece.encode("utf-8", "surrogateescape")
    if not _UNDECODED.search(piece) or re.search(rb"[\xc0-\xff][\x80-\xff]{3}|[\x80-\x9f][\xc0-\xff]{3}", data):
        return None
    try:
        return data.decode("cp1252")
    except UnicodeDecodeError:
        return None
