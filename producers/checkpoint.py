"""The explorer checkpoint: all that a feeder needs to go on where another stopped."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Self

import msgspec

from rollstream.producers.curriculum.mixing import SetState
from rollstream.wire import Kind


class PlannedBatch(msgspec.Struct, omit_defaults=True):
    """A batch whose rows are fixed."""

    id: str
    sets: list[tuple[str, str]]
    """Each task set's name and its rows, written as `0-15 20`."""
    kind: Kind = "train"

    @classmethod
    def of(cls, batch_id: str, picks: Mapping[str, Sequence[int]], kind: Kind = "train") -> Self:
        return cls(batch_id, [(name, _spell(rows)) for name, rows in picks.items()], kind)

    def rows(self) -> Iterator[tuple[str, int]]:
        for name, spelled in self.sets:
            for run in spelled.split():
                first, _, last = run.partition("-")
                yield from ((name, row) for row in range(int(first), int(last or first) + 1))


def _spell(rows: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for row in rows:
        if runs and runs[-1][1] == row - 1:
            runs[-1][1] = row
        else:
            runs.append([row, row])
    return " ".join(f"{first}-{last}" if last > first else str(first) for first, last in runs)


class FeederState(msgspec.Struct):
    latest_iteration: int = 0
    """The number of the last training batch that was planned."""
    taskset_states: list[SetState] = []
    open: list[PlannedBatch] = []
    """The batches that are not known to be finished and archived, oldest first."""
    stage: int = 0
    stage_start: int = 0
    """The steps that came before this stage."""
    position: int = 0
    """How much of the journal the selectors have learned from."""
    evaluated: int | None = None
    """The version at which the last eval was planned."""
    ended_at: int | None = None
    """The tasks that the run had when the feeder left. A restore that finds just those says that the data has ended."""
