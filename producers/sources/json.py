"""Reads JSON tasks, whatever the file is called: one object per line, one array, or objects that span lines."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice

from rollstream.producers.sources.record import TOO_LONG, SourceRow, UnreadableError
from rollstream.wire.limits import MAX_DEPTH, MAX_TASK_BYTES

_decode = json.JSONDecoder(strict=False).raw_decode
_IGNORED_PREFIXES = ("//", "#", "```")
_BETWEEN_ROWS = re.compile(r"(?:[\s,]+|(?://|#|```)[^\n]*\n)*")
_WRAPPER = re.compile(r'\{\s*"(?:data|rows|tasks|examples|questions|problems|items)"\s*:\s*\[(?=\s*\{)')


def is_ignorable(line: str) -> bool:
    """Return whether a line is blank, a comment, or a code fence that was copied from a web page."""
    return not line.strip() or line.lstrip().startswith(_IGNORED_PREFIXES)


def records(pieces: Iterator[str]) -> Iterator[SourceRow]:
    """Yield the rows of JSON text, whose first line with content shows whether they are one per line."""
    for line, piece in enumerate(pieces, 1):
        if not is_ignorable(piece):
            start, pieces = piece.strip(), chain([piece], pieces)
            spans_lines = start.startswith("[") or start.endswith(("{", "[")) or bool(_WRAPPER.match(start))
            # A line like `{"id": 1,` continues on the next, while `{"id": 1},` is a whole row.
            spans_lines = spans_lines or (start.endswith(",") and not start.endswith("},"))
            yield from _Document(pieces, line).records() if spans_lines else _json_lines(pieces, line)
            return


def _json_lines(pieces: Iterator[str], first: int) -> Iterator[SourceRow]:
    """Yield the rows of JSON Lines, numbering lines from `first`. A broken line gives a row with a `problem`."""
    for line, text in enumerate(pieces, first):
        piece = text
        while piece and not piece.endswith("\n"):
            piece = next(pieces, "")
            text += piece if len(text) <= MAX_TASK_BYTES else ""
        if len(text) > MAX_TASK_BYTES:
            yield SourceRow(line, None, problem=TOO_LONG)
            continue
        text = text.strip()
        while text and not text.startswith(_IGNORED_PREFIXES):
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
    """A streaming parser for rows that are not one per line.

    A broken row is fatal, since there is no telling where the next one starts.
    """

    def __init__(self, pieces: Iterator[str], line: int) -> None:
        self._pieces, self._line = pieces, line
        self._text, self._position = "", 0

    def records(self) -> Iterator[SourceRow]:
        self._read_more()
        closers = ""
        if wrapper := _WRAPPER.match(self._text, len(self._text) - len(self._text.lstrip())):
            closers = "]}"
            self._move_to(wrapper.end())
        while character := self._peek():
            if closers.startswith(character):
                closers = closers[1:]
                self._move_to(self._position + 1)
            elif character == "[" and not closers:
                closers = "]"
                self._move_to(self._position + 1)
            elif closers == "}":
                raise UnreadableError("the list of tasks is followed by other keys: save the list alone", self._line)
            else:
                yield self._record()
        if closers:
            raise UnreadableError(f"the file ends before its closing {closers[0]!r}: is it cut short?", self._line)

    def _peek(self) -> str:
        """Skip whitespace, commas and comments, and return the next character, or "" at the end of the file."""
        while True:
            between = _BETWEEN_ROWS.match(self._text, self._position)
            self._move_to(between.end() if between else self._position)
            if self._position < len(self._text) and not self._text.startswith(_IGNORED_PREFIXES, self._position):
                return self._text[self._position]
            if not self._read_more():
                return ""

    def _record(self) -> SourceRow:
        """Parse the row at the current position, reading more text until it is complete."""
        while True:
            try:
                value, end = _decode(self._text, self._position)
            except (ValueError, RecursionError) as error:
                lines = self._text.count("\n", self._position, getattr(error, "pos", self._position))
                # An error well before the end of what has been read cannot be mended by reading on.
                truncated = isinstance(error, json.JSONDecodeError) and (
                    error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                )
                if truncated and len(self._text) - self._position > MAX_TASK_BYTES:
                    raise UnreadableError(TOO_LONG, self._line) from None
                if not (truncated and self._read_more()):
                    raise UnreadableError(_explain(error), self._line + lines) from None
            else:
                record = SourceRow(self._line, value, self._text[self._position : end])
                self._move_to(end)
                return record

    def _move_to(self, to: int) -> None:
        self._line, self._position = self._line + self._text.count("\n", self._position, to), to

    def _read_more(self) -> bool:
        """Extend the buffer, and return whether there was more to read.

        The unparsed text at least doubles, so that a long row is parsed only a few times.
        """
        parts, size = [self._text[self._position :]], 0
        while size < max(len(parts[0]), 1 << 16) and (piece := list(islice(self._pieces, 1))):
            parts += piece
            size += len(piece[0])
        self._text, self._position = "".join(parts), 0
        return size > 0
