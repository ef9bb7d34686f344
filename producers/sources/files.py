"""Finds the task files that a path refers to, and detects each one's format from its content."""

import io
import re
import sys
import zlib
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from rollstream.config.tasks import GYM, HUB, SEEDS, STDIN, SourceConfig
from rollstream.errors import InputError
from rollstream.producers.sources import arrow, json, table, text
from rollstream.producers.sources.record import SourceRow, UnreadableError
from rollstream.producers.sources.seeds import seed_records
from rollstream.util.loading import load

_GYM_RECORDS = "rollstream.integrations.reasoning_gym.source:records"
_EXTENSIONS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_UNSUPPORTED_FORMATS = {
    b"PK\x03\x04": "a zip file or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"%PDF": "a PDF",
}


class SourceFile(NamedTuple):
    """One file or one data set, with an iterator over its rows."""

    name: str
    unit: str
    """What messages call a row's position: `line` or `row`."""
    records: Iterator[SourceRow]
    folder: Path = Path()
    """Where the relative paths in its rows start."""

    def place(self, line: int | None) -> str:
        """Describe a position in the file, for a message."""
        return self.name if line is None else f"{self.name}, {self.unit} {line}"


def source_files(source: SourceConfig, known: Collection[str]) -> Iterator[SourceFile]:
    """Yield a source's files, each of which stays open until the next is asked for.

    `known` has the column names by which a table's header is recognized.
    """
    if source.path.startswith(GYM):
        with closing(load("task source", _GYM_RECORDS, {}, Path())(source)) as generated:
            yield SourceFile(source.path, "row", generated)
    elif source.path.startswith(HUB) or arrow.is_saved_dataset(Path(source.path)):
        name = source.path.removeprefix(HUB)
        records = arrow.dataset_records(name, source.subset, source.split)
        yield SourceFile(source.path, "row", records, Path(name if Path(name).is_dir() else ""))
    elif source.path.startswith(SEEDS):
        yield SourceFile(source.path, "row", seed_records(source.path))
    elif source.path == STDIN:
        with io.FileIO(sys.stdin.fileno(), closefd=False) as file:
            yield _read_file("standard input", file, source, known)
    else:
        for path in _find_files(Path(source.path)):
            with naming_errors(SourceFile(str(path), "", iter(()))):
                file = io.FileIO(str(path))
            with file:
                yield _read_file(str(path), file, source, known)._replace(folder=path.parent)


@contextmanager
def naming_errors(file: SourceFile) -> Iterator[None]:
    """Turn an error in reading `file` into an InputError that names the file."""
    try:
        yield
    except UnreadableError as error:
        raise InputError(f"{file.place(error.line)}: {error}") from None
    except (EOFError, zlib.error):
        raise InputError(f"{file.name}: the gzip data is damaged or cut short") from None
    except OSError as error:
        raise InputError(f"{file.name}: {error.strerror or error}") from None


def _find_files(path: Path) -> list[Path]:
    """List the files of a folder or a glob in natural order. Any other path is taken as one file."""
    if path.is_dir():
        folder = path
        found = [file for file in path.rglob("*") if file.name.lower().removesuffix(".gz").endswith(_EXTENSIONS)]
    elif path.exists() or not re.search(r"[*?[]", str(path.relative_to(folder := _existing_parent(path)))):
        return [path]
    else:
        found = list(folder.glob(str(path.relative_to(folder))))
    # Hidden names are editors' and notebooks' copies, and `._` files from macOS.
    found = [f for f in found if f.is_file() and not any(p[0] == "." for p in f.relative_to(folder).parts)]
    if not found:
        raise InputError(f"{path}: no task files are there ({', '.join(_EXTENSIONS)})")
    return sorted(found, key=natural_key)


def natural_key(path: Path) -> tuple[str, Path]:
    """Return a sort key that compares digits as numbers, so that part-2 comes before part-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), path


def _existing_parent(path: Path) -> Path:
    return next(parent for parent in path.parents if parent.exists())


def _read_file(name: str, file: io.FileIO, source: SourceConfig, known: Collection[str]) -> SourceFile:
    """Detect whether a file is Parquet, Arrow or text, and start reading it."""
    with naming_errors(SourceFile(name, "", iter(()))):
        stream, head = text.unpacked(file)
        is_parquet = head.startswith(b"PAR1") or name.lower().endswith(".parquet")
        if is_parquet or head.startswith(arrow.ARROW_FILE) or name.lower().endswith(".arrow"):
            # Parquet is read from its end, so a stream that cannot seek is read into memory whole.
            seekable = file.seekable() and isinstance(stream, io.BufferedReader)
            whole = file if seekable else io.BytesIO(stream.read())
            if is_parquet:
                return SourceFile(name, "row", arrow.parquet_records(whole))
            whole.seek(0)
            return SourceFile(name, "row", arrow.arrow_records(whole, is_stream=not head.startswith(arrow.ARROW_FILE)))
        for magic, what in _UNSUPPORTED_FORMATS.items():
            if head.startswith(magic):
                raise UnreadableError(f"this is {what}: save it as CSV, JSONL or Parquet, gzipped if you like")
    return SourceFile(name, "line", _text_records(name, text.pieces(stream, head, source.encoding, name), known))


def _text_records(name: str, pieces: Iterator[str], known: Collection[str]) -> Iterator[SourceRow]:
    """Parse text as JSON if the file's name or its first line with content suggests that, and otherwise as a table."""
    top: list[str] = []
    for piece in pieces:
        top.append(piece)
        if not json.is_ignorable(piece) or len(top) > 1000:
            break
    named_json = name.lower().removesuffix(".gz").endswith("json") or ".jsonl" in Path(name).name.lower()
    looks_json = bool(top) and re.match(r"\s*(\{|\[\s*(\{|\]|$))", top[-1])
    pieces = chain(top, pieces)
    yield from json.records(pieces) if named_json or looks_json else table.records(pieces, known, name)
