"""Reads the groups of an export, and counts those that are damaged or lost."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from itertools import chain

from rollstream.errors import DamagedError
from rollstream.store.log.archive import Archive, Gap, LostGroupError
from rollstream.store.log.history import History
from rollstream.wire import Group, decode_group
from rollstream.wire.journal import Outcome, Record

_PAGE_BYTES = 4 << 20
_PAGE_GROUPS = 1024


@dataclass
class Omissions:
    """What an export leaves out. Reading the groups twice counts each once."""

    archive: Archive | None = None
    """The run's archive, in which the export looks past any gap."""
    skip_damaged: bool = False
    lost_tail: Gap | None = None
    """The part of the log that Redis counts as archived, and that lies past the archive's last file."""
    damaged: set[int] = field(default_factory=set)
    """The journal positions of the damaged groups that were skipped."""
    gaps: set[Gap] = field(default_factory=set)
    """The parts of the log that were skipped, since not even their records can be read."""
    lost: set[tuple[str, str]] = field(default_factory=set)
    """The batch and task of each group that a repair has set aside, and that has not been generated again."""


async def read_groups(history: History, end: int, outcome: str, omitted: Omissions) -> AsyncIterator[list[Group]]:
    """Yield the groups that had this outcome by journal position `end`, a page of bounded size at a time."""
    page, size = list[Outcome](), 0
    async for records in _records(history, omitted):
        for record in records:
            if isinstance(record, Outcome) and record.outcome == outcome and record.size and record.position <= end:
                page.append(record)
                if (size := size + record.size) >= _PAGE_BYTES or len(page) >= _PAGE_GROUPS:
                    yield await _read_page(history, page, omitted)
                    page, size = [], 0
    yield await _read_page(history, page, omitted)


async def _records(history: History, omitted: Omissions) -> AsyncIterator[list[Record]]:
    """Yield the archive's records, and then the later ones."""
    after = 0
    for part in chain(omitted.archive.survey() if omitted.archive else (), filter(None, [omitted.lost_tail])):
        if not isinstance(part, Gap):
            yield part.records
        elif omitted.skip_damaged:
            omitted.gaps.add(part)
        else:
            raise DamagedError(part.what)
        if not part.end:
            return
        after = part.end.position
    async for records in history.replay(after):
        yield records


async def _read_page(history: History, page: list[Outcome], omitted: Omissions) -> list[Group]:
    try:
        payloads = await history.payloads(page)
    except (DamagedError, LostGroupError) as error:
        if len(page) > 1:
            return [group for outcome in page for group in await _read_page(history, [outcome], omitted)]
        if isinstance(error, LostGroupError):
            omitted.lost.add((page[0].batch, page[0].task_id))
        elif omitted.skip_damaged:
            omitted.damaged.add(page[0].position)
        else:
            raise
        return []
    omitted.lost.difference_update((outcome.batch, outcome.task_id) for outcome in page)
    return [decode_group(payload) for payload in payloads]
