"""Works out from the journal which step each outcome belongs to, and what a rewind has superseded."""

from typing import Self

from rollstream.store.log.history import History
from rollstream.wire.journal import Outcome, Published, Record, Rewound, Sealed, Submitted


class Lineage:
    """The steps that lead to the run's latest one. Give `add` every record, in order.

    A rewind supersedes records that came before it, so an answer holds only for the records added so far.
    """

    def __init__(self) -> None:
        self.steps: list[Sealed] = []
        """The record of each step, in order."""
        self.rewinds: list[Rewound] = []
        self.position = 0
        """The position of the last record that was added."""
        self._members: list[list[int]] = []
        """For each step, the positions of its training outcomes."""
        self._step_at: dict[int, int] = {}
        self._unsealed: dict[int, int] = {}
        """The position of each delivered outcome that has no step yet, by offset."""
        self._dropped: dict[str, list[int]] = {}
        """The positions of the other training outcomes that have no step yet, by batch."""
        self._sealed_batches: dict[str, int] = {}
        self.publications: dict[int, Published] = {}
        """Every publication by version, in order."""
        self._superseded: set[int] = set()
        self._withdrawn_at: dict[str, int] = {}

    @classmethod
    async def read(cls, history: History) -> Self:
        """Return the lineage of the whole journal so far."""
        lineage = cls()
        async for records in history.replay():
            for record in records:
                lineage.add(record)
        return lineage

    def add(self, record: Record) -> None:
        self.position = record.position
        if isinstance(record, Outcome) and record.offset:
            self._unsealed[record.offset] = record.position
        elif isinstance(record, Outcome) and record.kind == "train":
            self._dropped.setdefault(record.batch, []).append(record.position)
        elif isinstance(record, Sealed):
            self._seal(record)
        elif isinstance(record, Published):
            self.publications[record.version] = record
        elif isinstance(record, Rewound):
            self._rewind(record)

    def _seal(self, sealed: Sealed) -> None:
        members = [self._unsealed.pop(offset) for offset in sealed.offsets if offset in self._unsealed]
        if sealed.batch:
            self._sealed_batches[sealed.batch] = sealed.step
        for batch in [batch for batch in self._dropped if not sealed.batch or batch in self._sealed_batches]:
            members += self._dropped.pop(batch)
        self.steps.append(sealed)
        self._members.append(members)
        self._step_at |= dict.fromkeys(members, sealed.step)

    def _rewind(self, rewound: Rewound) -> None:
        later = [position for members in self._members[rewound.step :] for position in members]
        for position in later:
            del self._step_at[position]
        self._superseded.update(later, self._unsealed.values(), *self._dropped.values())
        self._superseded.update(sealed.position for sealed in self.steps[rewound.step :])
        self._superseded.update(one.position for one in self.publications.values() if one.step > rewound.step)
        del self.steps[rewound.step :], self._members[rewound.step :]
        self._unsealed, self._dropped = {}, {}
        self._sealed_batches = {batch: step for batch, step in self._sealed_batches.items() if step <= rewound.step}
        self._withdrawn_at |= {one.batch: rewound.position for one in rewound.batches if one.withdrawn}
        self.rewinds.append(rewound)

    def step_of(self, outcome: Outcome) -> int | None:
        """Return the step that has a delivered group, or on the way to which a training task was dropped.

        It is None for an eval's outcome, for a superseded one, and until that step is sealed.
        """
        return self._step_at.get(outcome.position)

    def is_within(self, outcome: Outcome, step: int) -> bool:
        """Return whether an outcome belongs to one of the steps 1 to `step`."""
        return self._step_at.get(outcome.position, step + 1) <= step

    def step_of_version(self, version: int) -> int:
        """Return the last step that a version of the weights was trained on."""
        return self.publications[version].step if version in self.publications else 0

    def is_superseded(self, record: Record) -> bool:
        """Return whether a rewind has taken back a step, an outcome, a publication or an eval's submission."""
        if isinstance(record, Outcome | Submitted) and record.kind == "eval":
            return record.position < self._withdrawn_at.get(record.batch, 0)
        return record.position in self._superseded
