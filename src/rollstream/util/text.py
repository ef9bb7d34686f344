"""Decodes users' text files, both tasks and configs, as a stream of lines."""

import io
import json
import logging
import math
from collections.abc import Iterator
from functools import partial
from typing import IO

log = logging.getLogger(__name__)

PIECE = 1 << 20
"""The most characters that are read at once, so that memory stays flat however long a line is."""

# charset_normalizer scores how garbled a text looks. Read as Windows-1252, lines dense with real accents score up to
# about 0.5, and sentences in Cyrillic, Greek or CJK encodings mostly over 1. The first such line must be plainly
# Western, and a later one only not plainly something else.
_MAX_CHAOS_AT_FIRST, _MAX_CHAOS_LATER = 0.55, 1.0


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
    settled, is_windows = bool(encoding) or opened != "utf-8", False
    line, starts_line = 1, True
    try:
        for piece in iter(partial(text.readline, PIECE), ""):
            if not piece.isascii():
                data = piece.encode(errors="strict" if settled else "surrogateescape")
                if not settled:
                    found = _detect(data, _MAX_CHAOS_LATER if is_windows else _MAX_CHAOS_AT_FIRST)
                    if not found or (is_windows and found == "utf_8"):
                        raise UnicodeError
                    if found == "cp1252" and not is_windows:
                        log.warning(
                            "%s is not UTF-8, so it is read as Windows-1252; if it is not, save it as UTF-8", name
                        )
                    piece, settled, is_windows = data.decode(found), found == "utf_8", found == "cp1252"
                if starts_line:
                    piece = piece.removeprefix("\ufeff")  # Files that were concatenated have a BOM each.
            yield piece
            line += (starts_line := piece.endswith("\n"))
    except UnicodeError:
        raise EncodingError("Windows-1252, as the lines above are" if is_windows else opened.upper(), line) from None


def _detect(line: bytes, max_chaos: float) -> str | None:
    """Return the encoding of a line that is not ASCII: `utf_8`, `cp1252`, or None for neither."""
    from charset_normalizer import from_bytes  # The import is here so that ASCII files do not wait for it.

    # The library's own threshold and ranking would take some valid UTF-8, such as `Où?`, for Windows-1252.
    matches = from_bytes(line, cp_isolation=["utf_8", "cp1252"], threshold=math.inf, preemptive_behaviour=False)
    chaos = {match.encoding: match.chaos for match in matches}
    return "utf_8" if "utf_8" in chaos else "cp1252" if chaos.get("cp1252", math.inf) < max_chaos else None
