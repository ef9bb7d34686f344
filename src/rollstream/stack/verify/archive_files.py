"""Checks each file of the archive, and writes a damaged one again. No group is held in memory whole."""

from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator

import msgspec

from rollstream.errors import DamagedError, FormatError
from rollstream.stack.verify.aside import Aside
from rollstream.stack.verify.report import Damage, DamagedGroup, VerifyReport
from rollstream.store.log.archive import (
    Archive,
    Gap,
    LostGroupError,
    Segment,
    UnrecordedLosses,
    encode_records,
    read_records,
    write_group,
)
from rollstream.util.files import atomic
from rollstream.util.formatting import counted
from rollstream.wire.codec import Payload
from rollstream.wire.journal import Outcome, Record


def scan(archive: Archive, report: VerifyReport) -> Iterator[tuple[Segment | Gap, list[Damage]]]:
    """Read the whole archive and count it in the report. Yields each file or gap that has damage, with that damage."""
    unrecorded = UnrecordedLosses()
    for part in archive.survey():
        if isinstance(part, Gap):
            yield part, [describe_gap(part)]
            unrecorded = UnrecordedLosses()  # The gap may have held their records.
            continue
        unrecorded.add(part)
        report.files, report.groups = report.files + 1, report.groups + len(part.stored)
        report.bytes += part.size
        if found := [damage for damage in (_file_damage(part), _copy_damage(part)) if damage]:
            yield part, found
    for what, segment, outcomes in unrecorded.by_file():
        yield segment, [Damage("groups", what, [DamagedGroup.of(outcome) for outcome in outcomes])]


def describe_gap(gap: Gap) -> Damage:
    span = f"from position {gap.start.position + 1:,}"
    if gap.end:
        span += f" to {gap.end.position:,}, with {counted(gap.end.offset - gap.start.offset, 'delivered group')}"
    return Damage(
        "gap",
        f"{gap.what}, and no file has a copy of its records ({span}). Unless Redis still has them, a repair takes the "
        "run back to before them: first export what follows, with `--skip-damaged`",
    )


def _file_damage(segment: Segment) -> Damage | None:
    path, groups = (
        segment.path,
        [DamagedGroup.of(outcome) for outcome in segment.stored if not is_whole(segment, outcome)],
    )
    size = path.stat().st_size if path.is_file() else None
    if size is None:
        what = f"the archive lacks the file {path}"
    elif size < segment.size:
        what = f"{path} is cut short: it has {size:,} of its {segment.size:,} bytes"
    elif segment.damage:
        what = segment.damage
    elif groups:
        what = f"{path} is damaged: a group does not match its checksum"
    elif size > segment.size:
        what = f"{path} has {counted(size - segment.size, 'byte')} past its end"
    else:
        return None
    if not groups:
        return Damage("records", f"{what}. No record or group is lost")
    return Damage(
        "groups", f"{what}. Of its {counted(len(segment.stored), 'group')}, {len(groups):,} cannot be read", groups
    )


def _copy_damage(segment: Segment) -> Damage | None:
    """Return the damage to the copy of a file's records. A missing copy is none, since the next start writes it."""
    if segment.damage or not segment.copy.exists():
        return None
    try:
        records, _ = read_records(segment.copy)
    except FormatError as error:
        what = error.what if isinstance(error, DamagedError) else f"{segment.copy} is damaged in its header"
        return Damage("copy", f"{what}. It is a copy, so nothing is lost")
    # The encodings are compared, since a metric that is NaN equals nothing.
    if encode_records(records) != encode_records(segment.records):
        return Damage("copy", f"{segment.copy} does not have the same records as {segment.path}")
    return None


def is_whole(segment: Segment, outcome: Outcome) -> bool:
    try:
        deque(segment.chunks(outcome), maxlen=0)
    except (DamagedError, LostGroupError):
        return False
    return True


async def rewrite(
    segment: Segment, lost: Collection[int], chunks_of: Callable[[Outcome], Awaitable[Iterable[Payload]]], aside: Aside
) -> None:
    """Replace a file and its copy with sound ones, which lack the groups at the positions `lost`.

    `chunks_of` gives the bytes of each other group.
    """
    records: list[Record] = [
        msgspec.structs.replace(record, removed=True)
        if isinstance(record, Outcome) and record.position in lost
        else record
        for record in segment.records
    ]
    start = encode_records(records)
    aside.copy(segment.path)
    aside.copy(segment.copy)
    with atomic(segment.path) as file:
        file.write(start)
        for outcome in segment.stored:
            if outcome.position not in lost:
                write_group(file, await chunks_of(outcome))
    with atomic(segment.copy) as file:
        file.write(start)
