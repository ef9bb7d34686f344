"""JSON, whatever the file is called: an object a line, one array, or objects that span lines."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice

from rollstream.producers.sources.record import TOO_LONG, SourceRow, UnreadableError
from rollstream.producers.sources.text import PIECE
from rollstream.wire.limits import MAX_DEPTH, MAX_TASK_BYTES

_decode = json.JSONDecoder(strict=False).raw_decode
_NOISE = ("//", "#", "```")
_BETWEEN = re.compile(r"(?:[\s,]+|(?://|#|```)[^\n]*\n)*")
_WRAPPER = re.compile(r'\{\s*"(?:data|rows|tasks|examples|questions|problems|items)"\s*:\s*\[(?=\s*\{)')


def is_noise(line: str) -> bool:
    """A blank line, a comment, or the code fence of text that was copied from a page."""
    return not line.strip() or line.lstrip().startswith(_NOISE)


def records(pieces: Iterator[str]) -> Iterator[SourceRow]:
    for line, piece in enumerate(pieces, 1):
        if not is_noise(piece):
            start, pieces = piece.strip(), chain([piece], pieces)
            spans_lines = start.startswith("[") or start.endswith(("{", "[")) or bool(_WRAPPER.match(start))
            # `{"id": 1,` goes on below, and `{"id": 1},` does not.
            spans_lines = spans_lines or (start.endswith(",") and not start.endswith("},"))
            yield from _Document(pieces, line).records() if spans_lines else _lines(pieces, line)
            return


def _lines(pieces: Iterator[str], first: int) -> Iterator[SourceRow]:
    for line, text in enumerate(pieces, first):
        piece = text
        while len(piece) == PIECE and not piece.endswith("\n"):
            piece = next(pieces, "")
            text += piece if len(text) <= MAX_TASK_BYTES else ""
        if len(text) > MAX_TASK_BYTES:
            yield SourceRow(line, None, problem=TOO_LONG)
            continue
        text = text.strip()
        while text and not text.startswith(_NOISE):
            try:
                value, end = _decode(text)
            except (ValueError, RecursionError) as error:
                yield SourceRow(line, None, problem=_explain(error))
                break
            yield SourceRow(line, value, text[:end])
            text = text[end:].lstrip(", \t")


def _explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"lists or maps are nested more than {MAX_DEPTH} deep"
    if isinstance(error, json.JSONDecodeError):
        if error.doc.startswith(("}", "]"), error.pos) and error.doc[: error.pos].rstrip().endswith(","):
            return f"not valid JSON: there is a comma before the closing bracket at column {error.colno}"
        return f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
    return f"not valid JSON: {error}"


class _Document:
    """Rows that are not one to a line. After a broken one there is no telling where the next starts."""

    def __init__(self, pieces: Iterator[str], line: int) -> None:
        self._pieces, self._channel = pieces, line
        self._text, self._at = "", 0

    def records(self) -> Iterator[SourceRow]:
        self._more()
        closers = ""
        if wrapper := _WRAPPER.match(self._text, len(self._text) - len(self._text.lstrip())):
            closers = "]}"
            self._move(wrapper.end())
        while character := self._next():
            if closers.startswith(character):
                closers = closers[1:]
                self._move(self._at + 1)
            elif character == "[" and not closers:
                closers = "]"
                self._move(self._at + 1)
            elif closers == "}":
                raise UnreadableError("the list of tasks is followed by other keys: save the list alone", self._channel)
            else:
                yield self._record()
        if closers:
            raise UnreadableError(f"the file ends before its closing {closers[0]!r}: is it cut short?", self._channel)

    def _next(self) -> str:
        """Move to the next character that matters."""
        while True:
            between = _BETWEEN.match(self._text, self._at)
            self._move(between.end() if between else self._at)
            if self._at < len(self._text) and not self._text.startswith(_NOISE, self._at):
                return self._text[self._at]
            if not self._more():
                return ""

    def _record(self) -> SourceRow:
        while True:
            try:
                value, end = _decode(self._text, self._at)
            except (ValueError, RecursionError) as error:
                lines = self._text.count("\n", self._at, getattr(error, "pos", self._at))
                # An error well before the end of what has been read cannot be mended by reading on.
                cut = isinstance(error, json.JSONDecodeError) and (
                    error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                )
                if cut and len(self._text) - self._at > MAX_TASK_BYTES:
                    raise UnreadableError(TOO_LONG, self._channel) from None
                if not (cut and self._more()):
                    raise UnreadableError(_explain(error), self._channel + lines) from None
            else:
                record = SourceRow(self._channel, value, self._text[self._at : end])
                self._move(end)
                return record

    def _move(self, to: int) -> None:
        self._channel, self._at = self._channel + self._text.count("\n", self._at, to), to

    def _more(self) -> bool:
        """Read at least as much again as is waiting, so that a long row is parsed only a few times."""
        parts, size = [self._text[self._at :]], 0
        while size < max(len(parts[0]), 1 << 16) and (piece := list(islice(self._pieces, 1))):
            parts += piece
            size += len(piece[0])
        self._text, self._at = "".join(parts), 0
        return size > 0
