"""Reads CSV and TSV as spreadsheets save them. Every cell stays text."""

import csv
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice, zip_longest

from rollstream.producers.sources.record import TOO_LONG, SourceRow, UnreadableError
from rollstream.wire.limits import MAX_TASK_BYTES

log = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_MAX_HEADER_LINE = 30


def normalize_name(name: str) -> str:
    """Return a column's name in lower case with underscores for spaces, since both vary from file to file."""
    return re.sub(r"\s+", "_", name.strip().lower())


def records(pieces: Iterator[str], known: Collection[str], file: str) -> Iterator[SourceRow]:
    """Yield a table's rows. `known` has the column names that distinguish its header from any title above it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_TASK_BYTES))
    lines = _whole_lines(pieces)
    top = list(islice(lines, _MAX_HEADER_LINE))
    if not any(map(str.strip, top)):
        return
    above, separator, names = _find_header(top, known)
    if any(map(str.strip, top[:above])):
        log.warning("%s: the header is line %d, and what is above it is left out", file, above + 1)
    # One empty cell too many may be a stray separator that has shifted the others, unless every row has it.
    width = len(names) + all(line.rstrip(" \n").endswith(separator) for line in top[above + 1 :] if line.strip())
    while len(names) > 1 and not names[-1]:
        names.pop()
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UnreadableError(f"two columns are named {repeated[0]!r}", above + 1)
    needed = max((index + 1 for index, name in enumerate(names) if name in known), default=0)
    for line, exact, problem in _rows(chain(top[above + 1 :], lines), separator, above + 2):
        cells = [cell.strip() for cell in exact]
        if problem:
            yield SourceRow(line, None, problem=problem)
        elif not any(cells) or cells == ["```"] or (len(names) > 1 and _is_header(cells, names)):
            continue
        elif not needed <= len(cells) <= width or any(cells[len(names) :]):
            hint = f": put a value that holds {separator!r} in double quotes" if len(cells) > len(names) else ""
            yield SourceRow(line, None, problem=f"the header has {len(names)} cells and this row {len(cells)}{hint}")
        else:
            yield SourceRow(line, _named(names, exact), stripped=None if exact == cells else _named(names, cells))


def _named(names: Sequence[str], cells: Sequence[str]) -> dict[str, str]:
    return {name: cell for name, cell in zip_longest(names, cells, fillvalue="") if name}


def _is_header(cells: Sequence[str], names: Sequence[str]) -> bool:
    """Return whether a row repeats the header, as happens where files were concatenated."""
    return len(cells) == len(names) and len(cells[0]) == len(names[0]) and list(map(normalize_name, cells)) == names


def _whole_lines(pieces: Iterator[str]) -> Iterator[str]:
    """Join the pieces of each long line, and refuse a line that is over the size limit of a task."""
    for line, text in enumerate(pieces, 1):
        piece = text
        while piece and not piece.endswith("\n"):
            text += (piece := next(pieces, ""))
            if len(text) > MAX_TASK_BYTES:
                raise UnreadableError(TOO_LONG, line)
        yield text


def _find_header(top: Sequence[str], known: Collection[str]) -> tuple[int, str, list[str]]:
    """Return the header's line index, separator and column names, choosing those that give the most known names."""
    candidates = [
        (
            index,
            separator,
            [normalize_name(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))],
        )
        for index, line in enumerate(top)
        for separator in _SEPARATORS
        if line.strip()
    ]

    def score(candidate: tuple[int, str, list[str]]) -> tuple[int, bool, int, int]:
        index, _, names = candidate
        found = len(set(names).intersection(known))
        # Below the first line, one known name beside a sentence is a data row whose label happens to be "question".
        is_data = index and found == 1 and any(name.count("_") > 3 or name.endswith(("?", ".", "!")) for name in names)
        return 0 if is_data else found, sum(map(bool, names)) > 1, -index, len(names)

    index, separator, names = max(candidates, key=score)
    # If there is only one column, each whole line is its cell, commas included.
    return index, separator if len(names) > 1 else _NO_SEPARATOR, names


def _rows(lines: Iterator[str], separator: str, line: int) -> Iterator[tuple[int, list[str], str]]:
    """Yield each row's line number, its cells, and what is wrong with its quoting, if anything.

    White space around a cell is dropped, except within its quotes.
    """
    consumed: list[str] = []

    def recording() -> Iterator[str]:
        for text in lines:
            consumed.append(text)
            yield text

    reader = csv.reader(recording(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        problem = ""
        try:
            cells = _unpadded(next(reader), consumed, separator)
        except StopIteration:
            return
        except csv.Error:
            cells = [cell.strip() for cell in consumed[0].split(separator)]
            if len(consumed) > 1:
                raise UnreadableError("a double quote opens a cell here and is not properly closed", line) from None
            # Tab-separated files are often written with no quoting at all.
            if separator not in ("\t", _NO_SEPARATOR):
                if re.fullmatch(rf'(?:\s*(?:"(?:[^"]|"")*+"\s*|[^"{separator}]*+)(?:[{separator}]|$))+', consumed[0]):
                    cells = next(csv.reader(consumed, delimiter=separator, skipinitialspace=True))
                    cells = _unpadded(cells, consumed, separator)
                else:
                    problem = 'a double quote is out of place: inside a quoted cell, write it twice ("")'
        yield line, cells, problem
        line += len(consumed)
        consumed.clear()


def _unpadded(cells: list[str], lines: Sequence[str], separator: str) -> list[str]:
    """Strip the cells that have no quotes in the row's `lines`. The csv module does not tell which those are."""
    if (stripped := [cell.strip() for cell in cells]) == cells:
        return cells
    quoted = re.findall(rf' *+(?:"((?:[^"]++|"")*+)")?[^{separator}]*+(?:[{separator}]|\Z)', "".join(lines))
    return [text.replace('""', '"') or cell for cell, text in zip(stripped, quoted, strict=False)]
