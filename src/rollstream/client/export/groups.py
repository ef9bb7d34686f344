"""Reads the groups of an export with their steps, and counts those that are left out."""

from collections import Counter
from collections.abc import AsyncIterator, Container
from dataclasses import dataclass, field
from itertools import chain

from rollstream.errors import DamagedError
from rollstream.monitoring.scores import EvalScores
from rollstream.store.log.archive import Archive, Gap, LostGroupError
from rollstream.store.log.history import History
from rollstream.store.log.lineage import Lineage
from rollstream.wire import Group, decode_group
from rollstream.wire.batch_ids import eval_key
from rollstream.wire.journal import Outcome, Record, Rewound, Sealed, Submitted

_PAGE_BYTES = 4 << 20
_PAGE_GROUPS = 1024

GroupPage = list[tuple[Group, int | None]]
"""Groups, each with its step, or None if it has none yet."""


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
    superseded: set[int] = field(default_factory=set)
    """The journal positions of the groups that a rewind has taken back, or whose eval has been done again."""
    unpaired: Counter[str] = field(default_factory=Counter)
    """The number of groups that gave no preference pair, by reason."""


class GroupSource:
    """The groups that a run had delivered, or with `evals` evaluated, by journal position `end`."""

    def __init__(
        self, history: History, end: int, omitted: Omissions, *, evals: bool, steps: Container[int | None] | None
    ) -> None:
        self._history, self._end, self._omitted, self._steps = history, end, omitted, steps
        self._outcome = "evaluated" if evals else "delivered"
        self._lineage = Lineage()
        self._eval_steps: dict[tuple[str, int | None], int | None] = {}
        self._replaced: set[tuple[str, int | None]] = set()
        """The evals that were submitted, and that `EvalScores` no longer lists."""

    async def read_steps(self) -> None:
        """Read the journal through before any group, since later records give a group its step or supersede it."""
        scores = EvalScores()
        async for record in self._records():
            if isinstance(record, Sealed | Rewound):
                # `Lineage` needs every step in its place, also one whose record is in a gap.
                for step in range(len(self._lineage.steps) + 1, record.step + isinstance(record, Rewound)):
                    self._lineage.add(Sealed(step, position=0, time=0))
            self._lineage.add(record)
            if self._outcome == "evaluated":
                scores.add(record)
                if isinstance(record, Submitted) and record.kind == "eval":
                    self._replaced.add(eval_key(record.batch))
        self._eval_steps = {(one.name, one.version): one.step for one in scores.evaluations()}
        self._replaced -= self._eval_steps.keys()

    async def pages(self) -> AsyncIterator[GroupPage]:
        """Yield the groups of the wanted steps, a page of bounded size at a time."""
        page, size = list[Outcome](), 0
        async for record in self._records():
            if not (isinstance(record, Outcome) and record.outcome == self._outcome and record.size):
                continue
            if self._lineage.is_superseded(record) or eval_key(record.batch) in self._replaced:
                self._omitted.superseded.add(record.position)
            elif self._steps is None or self._step_of(record) in self._steps:
                page.append(record)
                if (size := size + record.size) >= _PAGE_BYTES or len(page) >= _PAGE_GROUPS:
                    yield await self._read_page(page)
                    page, size = [], 0
        yield await self._read_page(page)

    def _step_of(self, outcome: Outcome) -> int | None:
        return (
            self._eval_steps.get(eval_key(outcome.batch)) if outcome.kind == "eval" else self._lineage.step_of(outcome)
        )

    async def _records(self) -> AsyncIterator[Record]:
        async for records in _record_pages(self._history, self._omitted):
            for record in records:
                if record.position <= self._end:
                    yield record

    async def _read_page(self, page: list[Outcome]) -> GroupPage:
        try:
            payloads = await self._history.payloads(page)
        except (DamagedError, LostGroupError) as error:
            if len(page) > 1:
                return [found for outcome in page for found in await self._read_page([outcome])]
            if isinstance(error, LostGroupError):
                self._omitted.lost.add((page[0].batch, page[0].task_id))
            elif self._omitted.skip_damaged:
                self._omitted.damaged.add(page[0].position)
            else:
                raise
            return []
        self._omitted.lost.difference_update((outcome.batch, outcome.task_id) for outcome in page)
        return [(decode_group(payload), self._step_of(one)) for one, payload in zip(page, payloads, strict=True)]


async def _record_pages(history: History, omitted: Omissions) -> AsyncIterator[list[Record]]:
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
