"""The archive: the journal and its groups, in immutable files in the run's folder.

A file is named for the mark at which it starts, so a lookup needs no index and two archivers that race write the same
name: the first wins. Its layout is the header, the records as MessagePack, then each kept group behind its CRC-32.

The header and records of each file have a copy in the folder `journal`. Damage to one file thus costs only groups,
which can be generated again, and never the knowledge of which tasks and steps they were.

A `Rewound` record is the last of its file. Steps thus rise within a file, and the names alone tell which file has the
latest step of a number.
"""

import os
import re
import struct
import time
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from rollstream.errors import DamagedError, FormatError
from rollstream.store.log.streams import Mark
from rollstream.util import formats
from rollstream.util.files import atomic
from rollstream.wire.codec import Payload
from rollstream.wire.journal import Lost, Outcome, Record, Rewound, Sealed

FILE_BYTES = 32 << 20
FILE_RECORDS = 8192
_MAGIC = b"RSAR"
_HEADER = struct.Struct("<4sHII")  # magic, format, the records' length, their CRC-32
_CRC = struct.Struct("<I")
_NAME = re.compile(r"(\d+)-(\d+)-(\d+)\.(?:seg|rec)")
_ABANDONED_AFTER = 300
_CHUNK_BYTES = 4 << 20

_records: msgspec.msgpack.Decoder[list[Record]] = msgspec.msgpack.Decoder(list[Record])


class LostGroupError(FormatError):
    """A group was asked for that a repair has taken out of the archive."""


def encode_records(records: Sequence[Record]) -> bytes:
    """Return the header and records with which an archive file starts."""
    index = msgspec.msgpack.encode(records)
    return _HEADER.pack(_MAGIC, formats.ARCHIVE.version, len(index), zlib.crc32(index)) + index


def read_records(path: Path) -> tuple[list[Record], int]:
    """Return the records of an archive file or of its copy, and the byte at which they end."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise DamagedError(f"the archive lacks the file {path}") from None
    with file:
        header = file.read(_HEADER.size)
        magic, found, length, crc = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        if magic != _MAGIC or not found:
            raise DamagedError(f"{path} is damaged: its header is not that of an archive file")
        formats.ARCHIVE.check(found, path)
        if _HEADER.size + length > os.fstat(file.fileno()).st_size:
            raise DamagedError(f"{path} is damaged: it ends within its records")
        index = file.read(length)
    if not index or zlib.crc32(index) != crc:
        raise DamagedError(f"{path} is damaged: its records do not match their checksum")
    return _records.decode(index), _HEADER.size + length


def first_file(records: Sequence[Record]) -> Sequence[Record]:
    """Return as many of these records as go into the next file."""
    size = 0
    for count, record in enumerate(records, 1):
        size += record.size + len(record.payload) if isinstance(record, Outcome) else 0
        if size >= FILE_BYTES or count == FILE_RECORDS or isinstance(record, Rewound):
            return records[:count]
    return records


def end_of(start: Mark, records: Sequence[Record]) -> Mark:
    """Return the mark at the end of a file that starts at `start` and has these records."""
    delivered = sum(isinstance(record, Outcome) and record.offset > 0 for record in records)
    steps = (record.step for record in reversed(records) if isinstance(record, Sealed | Rewound))
    return Mark(records[-1].position, start.offset + delivered, next(steps, start.step))


def describe_group(outcome: Outcome) -> str:
    return f"the group of task {outcome.task_id!r} of batch {outcome.batch!r}"


class Segment:
    """One archive file. Its records are read at once, from their copy if need be, and its groups on demand."""

    def __init__(self, path: Path, copy: Path, start: Mark) -> None:
        self.path, self.copy, self.start = path, copy, start
        self.damage: str | None = None
        """Why the file's own records could not be read, if these came from the copy."""
        try:
            self.records, self._groups_start = read_records(path)
        except FormatError as error:
            try:
                self.records, self._groups_start = read_records(copy)
            except DamagedError:
                raise error from None
            # A format that the copy does not share is a damaged header, and no sign of a newer release.
            self.damage = error.what if isinstance(error, DamagedError) else f"{path} is damaged in its header"

    @cached_property
    def end(self) -> Mark:
        return end_of(self.start, self.records)

    @cached_property
    def kept(self) -> list[Outcome]:
        """The outcomes whose group was stored in this file."""
        return [record for record in self.records if isinstance(record, Outcome) and record.size]

    @cached_property
    def stored(self) -> list[Outcome]:
        """The outcomes whose group no repair has taken out."""
        return [outcome for outcome in self.kept if not outcome.removed]

    @cached_property
    def size(self) -> int:
        """The size in bytes of the file when it is whole."""
        return self._groups_start + sum(_CRC.size + outcome.size for outcome in self.stored)

    @cached_property
    def _file_offsets(self) -> dict[int, int]:
        """The byte at which each group starts in the file, by its outcome's journal position."""
        starts, start = {}, self._groups_start
        for outcome in self.stored:
            starts[outcome.position], start = start, start + _CRC.size + outcome.size
        return starts

    def payloads(self, outcomes: Sequence[Outcome]) -> Iterator[tuple[Outcome, bytes]]:
        """Yield each of these outcomes with its encoded group."""
        with self._open() as file:
            for outcome in outcomes:
                self._seek(file, outcome)
                crc, data = file.read(_CRC.size), file.read(outcome.size)
                self._check(outcome, crc, len(data), zlib.crc32(data))
                yield outcome, data

    def chunks(self, outcome: Outcome) -> Iterator[bytes]:
        """Yield a group's bytes in chunks. Raises at the end if it is damaged."""
        with self._open() as file:
            self._seek(file, outcome)
            crc, length, found = file.read(_CRC.size), 0, 0
            while chunk := file.read(min(_CHUNK_BYTES, outcome.size - length)):
                length, found = length + len(chunk), zlib.crc32(chunk, found)
                yield chunk
        self._check(outcome, crc, length, found)

    def check_size(self) -> None:
        """Raise DamagedError if the file is missing or cut short. This reads none of it."""
        with self._open() as file:
            if (found := os.fstat(file.fileno()).st_size) < self.size:
                raise DamagedError(f"{self.path} is cut short: it has {found:,} of its {self.size:,} bytes")

    def write_copy(self) -> None:
        """Write the copy of the file's header and records."""
        with self._open() as file, atomic(self.copy) as copy:
            copy.write(file.read(self._groups_start))

    def _open(self) -> BinaryIO:
        try:
            return self.path.open("rb")
        except FileNotFoundError:
            raise DamagedError(f"the archive lacks the file {self.path}") from None

    def _seek(self, file: BinaryIO, outcome: Outcome) -> None:
        if outcome.position not in self._file_offsets:
            raise LostGroupError(
                f"{describe_group(outcome)} was damaged, and `rollstream verify --repair` set it aside"
            )
        file.seek(self._file_offsets[outcome.position])

    def _check(self, outcome: Outcome, crc: bytes, length: int, found: int) -> None:
        if length < outcome.size:
            raise DamagedError(f"{self.path} is cut short, and lacks {describe_group(outcome)}")
        if crc != _CRC.pack(found):
            raise DamagedError(f"{self.path} is damaged: {describe_group(outcome)} does not match its checksum")


class Gap(NamedTuple):
    """A part of the log whose records are in no readable file. `end` is None if no file follows."""

    start: Mark
    end: Mark | None
    what: str


class UnrecordedLosses:
    """Finds the groups that a repair took out of a file, and whose `Lost` records have gone with a later file."""

    def __init__(self) -> None:
        self._removed: dict[int, tuple[Segment, Outcome]] = {}

    def add(self, segment: Segment) -> None:
        """Take account of the next file."""
        for record in segment.records:
            if isinstance(record, Outcome) and record.removed:
                self._removed[record.position] = segment, record
            elif isinstance(record, Lost):
                self._removed.pop(record.outcome_position, None)

    def by_file(self) -> Iterator[tuple[str, Segment, list[Outcome]]]:
        """Yield a sentence on each file that lacks such groups, the file, and their outcomes."""
        for segment, pairs in groupby(self._removed.values(), key=lambda pair: pair[0]):
            what = f"{segment.path} lacks groups that a repair set aside, and the archive has lost its record of that"
            yield what, segment, [outcome for _, outcome in pairs]


class Archive:
    """The archive in one run's folder."""

    def __init__(self, run_dir: Path) -> None:
        self.folder, self._copies = run_dir / "archive", run_dir / "journal"
        self._starts: list[Mark] = []
        self._open = lru_cache(maxsize=8)(lambda start: Segment(*self.paths(start), start))

    def _path(self, start: Mark) -> Path:
        return self.folder / f"{start.position:012d}-{start.offset:012d}-{start.step:09d}.seg"

    def paths(self, start: Mark) -> tuple[Path, Path]:
        """Return the paths of the file that starts at this mark, and of the copy of its records."""
        path = self._path(start)
        return path, self._copies / f"{path.stem}.rec"

    def starts(self) -> list[Mark]:
        """List the marks at which the files start, including those of which only the copy is left."""
        self._starts = sorted(_starts_in(self._copies) | _starts_in(self.folder))
        return self._starts

    def end(self) -> Mark:
        """Return the mark at which the last file ends."""
        return self._open(self._starts[-1]).end if self.starts() else Mark()

    def survey(self) -> Iterator[Segment | Gap]:
        """Yield every file in order, and a `Gap` wherever the records cannot be read."""
        starts, end = self.starts(), Mark()
        for index, start in enumerate(starts):
            if start != end:
                yield Gap(end, start, f"the archive lacks the file {self._path(end)}")
            try:
                segment = self._open(start)
            except DamagedError as error:
                following = starts[index + 1] if index + 1 < len(starts) else None
                yield Gap(start, following, error.what)
                end = following or end
            else:
                yield segment
                end = segment.end

    def segments(self) -> Iterator[Segment]:
        """Yield every file in order. Raises DamagedError at a gap."""
        for part in self.survey():
            if isinstance(part, Gap):
                raise DamagedError(part.what)
            yield part

    def check_files(self) -> None:
        """Raise DamagedError if a file is missing, or the last one is cut short. This reads only that one's records."""
        # A copy is written after its file, so listing the copies first is safe while an archiver runs.
        if missing := _starts_in(self._copies) - _starts_in(self.folder):
            raise DamagedError(f"the archive lacks the file {self._path(min(missing))}")
        if starts := self.starts():
            self._open(starts[-1]).check_size()

    def check_all_files(self) -> None:
        """Raise DamagedError if any file is missing or cut short. This reads all records, and no groups."""
        unrecorded = UnrecordedLosses()
        for segment in self.segments():
            segment.check_size()
            unrecorded.add(segment)
        for what, _, _ in unrecorded.by_file():
            raise DamagedError(what)

    def at(self, start: Mark) -> Segment | None:
        """Return the file that starts at this mark, if there is one."""
        return self._open(start) if any(path.exists() for path in self.paths(start)) else None

    def find(self, field: str, number: int) -> Segment | None:
        """Return the file that contains `number`, which is a `position`, an `offset` or a `step`, as `field` says."""
        if field == "step":
            # The files are listed each time, since a new one may have superseded the step in one that is known.
            start = next((start for start in reversed(self.starts()) if start.step < number), None)
            return segment if start and number <= (segment := self._open(start)).end.step else None
        axis = Mark._fields.index(field)
        for relist in (False, True):
            starts = self.starts() if relist else self._starts
            if index := bisect_left(starts, number, key=lambda start: start[axis]):
                segment = self._open(starts[index - 1])
                if number <= segment.end[axis]:
                    return segment
        return None

    def sweep(self) -> None:
        """Remove the temporary files of writers that were killed, and write any copy that a file lacks."""
        for folder in (self.folder, self._copies, self.folder.parent):
            for path in folder.glob(".*.tmp"):
                with suppress(OSError):
                    if path.stat().st_mtime < time.time() - _ABANDONED_AFTER:
                        path.unlink()
        for start in _starts_in(self.folder) - _starts_in(self._copies):
            with suppress(OSError, FormatError):
                self._with_copy(start)

    def _with_copy(self, start: Mark) -> Segment:
        """Return the file that starts at this mark, once its records have their copy."""
        segment = self._open(start)
        if not segment.copy.exists():
            segment.write_copy()
        return segment

    def write(self, start: Mark, records: Sequence[Record], payloads: Mapping[int, bytes | Iterable[bytes]]) -> Segment:
        """Write and return the file that starts at `start`. If another archiver wrote it first, return that one.

        A large group is given as its pieces, so that it is never in memory whole.
        """
        index = msgspec.msgpack.encode(records)
        try:
            with atomic(self._path(start), overwrite=False) as file:
                file.write(_HEADER.pack(_MAGIC, formats.ARCHIVE.version, len(index), zlib.crc32(index)) + index)
                for record in records:
                    if isinstance(record, Outcome) and record.size:
                        write_group(file, payloads[record.position])
        except FileExistsError:
            pass
        return self._with_copy(start)


def write_group(file: BinaryIO, group: bytes | Iterable[Payload]) -> None:
    """Append a group to a file, behind its checksum."""
    if isinstance(group, bytes):
        file.writelines((_CRC.pack(zlib.crc32(group)), group))
        return
    start, crc = file.tell(), 0
    file.seek(_CRC.size, os.SEEK_CUR)
    for piece in group:
        crc = zlib.crc32(piece, crc)
        file.write(piece)
    file.seek(start)
    file.write(_CRC.pack(crc))
    file.seek(0, os.SEEK_END)


def _starts_in(folder: Path) -> set[Mark]:
    names = os.listdir(folder) if folder.is_dir() else []
    return {Mark(*map(int, match.groups())) for name in names if (match := _NAME.fullmatch(name))}
