"""Decodes users' text files, both tasks and configs, as a stream of lines."""

import io
import json
import logging
import re
from collections.abc import Iterator
from functools import partial
from typing import IO

log = logging.getLogger(__name__)

PIECE = 1 << 20
"""The most characters that are read at once, so that memory stays flat however long a line is."""

_OTHER_SCRIPT = re.compile(rb"[\xc0-\xff][\x80-\xff]{3}|[\x80-\x9f][\xc0-\xff]{3}")
"""A whole word of bytes outside ASCII, which Cyrillic, Greek and CJK encodings have and Western languages do not.

Statistical detectors cannot make this check on a few lines. chardet takes `Café` for Cyrillic, and both it and
charset_normalizer take some short Russian prompts for Windows-1252.
"""
_UTF_8 = re.compile(rb"[\xc2-\xc5\xce\xcf][\x80-\xbf]|[\xe2-\xe8][\x80-\xbf]{2}")
"""An accented or Greek letter, a sign or a common CJK character in UTF-8, which reads as `Ã©` or `â€”` in Windows-1252.

Other valid sequences occur there by chance, as in `Fuß“` and `café…”`.
"""


class EncodingError(Exception):
    """A line cannot be decoded."""

    def __init__(self, expected: str, line: int) -> None:
        super().__init__(f"this text is not {expected}")
        self.line = line


def read_lines(stream: IO[bytes], head: bytes, name: str, encoding: str | None = None) -> Iterator[str]:
    """Yield the lines of a text in `encoding`, or else in UTF-8, UTF-16, UTF-32 or Windows-1252.

    `head` is the first few bytes of `stream`, and `name` is what a warning calls it. A line that is longer than PIECE
    comes in parts. A text that changes its encoding is refused, since reading on would garble one of its parts.
    """
    opened = encoding or json.detect_encoding(head)
    # Undecodable bytes are escaped, so that a line can be decoded again and an error can name its line.
    text = io.TextIOWrapper(stream, opened, errors="surrogateescape")
    undecided, windows_since = not encoding and opened == "utf-8", 0
    line, starts_line = 1, True
    try:
        for piece in iter(partial(text.readline, PIECE), ""):
            if not piece.isascii():
                if windows_since:
                    piece = _from_windows(piece)
                elif undecided and _encoding_of(piece) == "cp1252":
                    piece, windows_since = _from_windows(piece), line
                    log.warning("%s is not UTF-8, so it is read as Windows-1252; if it is not, set `encoding`", name)
                undecided = False
                piece.encode()  # This raises if any byte is still escaped.
                if starts_line:
                    piece = piece.removeprefix("\ufeff")  # Files that were concatenated have a BOM each.
            yield piece
            line += (starts_line := piece.endswith("\n"))
    except UnicodeError:
        expected = f"Windows-1252, as line {windows_since} is" if windows_since else opened.upper()
        raise EncodingError(expected, line) from None


def _encoding_of(piece: str) -> str | None:
    """Return the encoding in which a line is valid: `utf_8`, `cp1252`, or None for neither."""
    from charset_normalizer import from_bytes  # The import is here so that ASCII files do not wait for it.

    # No samples are scored for plausibility, by which the library would take valid UTF-8 such as `Où?` for cp1252.
    data = piece.encode(errors="surrogateescape")
    best = from_bytes(data, cp_isolation=["utf_8", "cp1252"], steps=1, chunk_size=0, preemptive_behaviour=False).best()
    return best.encoding if best else None


def _from_windows(piece: str) -> str:
    """Decode a line again as Windows-1252. Nearly any bytes are valid in it, so UTF-8 and other scripts are refused."""
    data = piece.encode(errors="surrogateescape")
    if data == piece.encode(errors="ignore") or _OTHER_SCRIPT.search(data) or _UTF_8.search(data):
        raise UnicodeError
    return data.decode("cp1252")
