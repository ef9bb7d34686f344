"""The archive: the journal and its groups, in immutable files in the run's folder.

A file is named for the mark at which it starts, so a lookup needs no index and two archivers that race write the same
name: the first wins. Its layout is the header, the records as MessagePack, then each kept group behind its CRC-32.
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
from pathlib import Path
from typing import BinaryIO

import msgspec

from rollstream.errors import FormatError
from rollstream.store.log.streams import Mark
from rollstream.util import formats
from rollstream.util.files import atomic
from rollstream.wire.journal import Outcome, Record, Sealed

_MAGIC = b"RSAR"
_HEADER = struct.Struct("<4sHII")  # magic, format, the records' length, their CRC-32
_CRC = struct.Struct("<I")
_NAME = re.compile(r"(\d+)-(\d+)-(\d+)\.seg")
_ABANDONED_AFTER = 300

_records: msgspec.msgpack.Decoder[list[Record]] = msgspec.msgpack.Decoder(list[Record])


class Segment:
    """One archive file. Its records are read when it is opened, and its groups on demand."""

    def __init__(self, path: Path, start: Mark) -> None:
        self.path, self.start = path, start
        with path.open("rb") as file:
            header = file.read(_HEADER.size)
            if len(header) < _HEADER.size or not header.startswith(_MAGIC):
                raise FormatError(f"{path} is not an archive file")
            _, found, length, crc = _HEADER.unpack(header)
            formats.ARCHIVE.check(found, path)
            self.records = _records.decode(self._checked(file.read(length), crc))
        self._groups_start = _HEADER.size + length

    @cached_property
    def end(self) -> Mark:
        delivered = sum(isinstance(record, Outcome) and record.offset > 0 for record in self.records)
        steps = sum(isinstance(record, Sealed) for record in self.records)
        return Mark(self.records[-1].position, self.start.offset + delivered, self.start.step + steps)

    @cached_property
    def kept(self) -> list[Outcome]:
        """The outcomes whose group is stored in this file."""
        return [record for record in self.records if isinstance(record, Outcome) and record.size]

    @cached_property
    def _file_offsets(self) -> dict[int, int]:
        """The byte at which each group starts in the file, by its outcome's journal position."""
        starts, start = {}, self._groups_start
        for outcome in self.kept:
            starts[outcome.position], start = start, start + _CRC.size + outcome.size
        return starts

    def payloads(self, outcomes: Sequence[Outcome]) -> Iterator[tuple[Outcome, bytes]]:
        """Yield each of these outcomes with its encoded group."""
        with self.path.open("rb") as file:
            for outcome in outcomes:
                file.seek(self._file_offsets[outcome.position])
                crc = int.from_bytes(file.read(_CRC.size), "little")
                yield outcome, self._checked(file.read(outcome.size), crc)

    def _checked(self, data: bytes, crc: int) -> bytes:
        if not data or zlib.crc32(data) != crc:
            raise FormatError(f"{self.path} is damaged: a checksum does not match")
        return data


class Archive:
    """The archive in one run's folder."""

    def __init__(self, run_dir: Path) -> None:
        self.folder = run_dir / "archive"
        self._starts: list[Mark] = []
        self._open = lru_cache(maxsize=8)(lambda start: Segment(self._path(start), start))

    def _path(self, start: Mark) -> Path:
        return self.folder / f"{start.position:012d}-{start.offset:012d}-{start.step:09d}.seg"

    def _list(self) -> list[Mark]:
        names = os.listdir(self.folder) if self.folder.is_dir() else []
        self._starts = sorted(Mark(*map(int, match.groups())) for name in names if (match := _NAME.fullmatch(name)))
        return self._starts

    def end(self) -> Mark:
        """Return the mark at which the last file ends."""
        return self._open(self._starts[-1]).end if self._list() else Mark()

    def segments(self) -> Iterator[Segment]:
        """Yield every file in order. Raises FormatError if one is missing."""
        end = Mark()
        for start in self._list():
            if start != end:
                raise FormatError(f"the archive lacks the file {self._path(end)}")
            segment = self._open(start)
            yield segment
            end = segment.end

    def at(self, start: Mark) -> Segment | None:
        """Return the file that starts at this mark, if there is one."""
        return self._open(start) if self._path(start).exists() else None

    def find(self, field: str, number: int) -> Segment | None:
        """Return the file that contains `number`, which is a `position`, an `offset` or a `step`, as `field` says."""
        axis = Mark._fields.index(field)
        for relist in (False, True):
            starts = self._list() if relist else self._starts
            if index := bisect_left(starts, number, key=lambda start: start[axis]):
                segment = self._open(starts[index - 1])
                if number <= segment.end[axis]:
                    return segment
        return None

    def sweep(self) -> None:
        """Remove the temporary files of writers that were killed, here and beside the checkpoints."""
        for path in (*self.folder.glob(".*.tmp"), *self.folder.parent.glob(".*.tmp")):
            with suppress(OSError):
                if path.stat().st_mtime < time.time() - _ABANDONED_AFTER:
                    path.unlink()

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
                        _write_group(file, payloads[record.position])
        except FileExistsError:
            pass
        return self._open(start)


def _write_group(file: BinaryIO, group: bytes | Iterable[bytes]) -> None:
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
