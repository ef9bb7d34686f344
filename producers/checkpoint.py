"""The feeder's checkpoint, stored under the name `explorer`: all that a new feeder needs in order to resume."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import msgspec

from rollstream.errors import DamagedError
from rollstream.producers.curriculum.mixing import SetState
from rollstream.store.tasks.batches import Origin
from rollstream.wire import Kind
from rollstream.wire.journal import BatchStage, SetEpoch


class PlannedBatch(msgspec.Struct, omit_defaults=True):
    """A batch whose rows have been picked, whether or not it has been submitted yet."""

    id: str
    sets: list[tuple[str, str]]
    """Each task set's name, and its row numbers as ranges such as `0-15 20`."""
    kind: Kind = "train"
    stage: BatchStage | None = None
    epochs: list[SetEpoch] = []

    @classmethod
    def of(cls, batch_id: str, picks: Mapping[str, Sequence[int]], kind: Kind = "train") -> Self:
        """Build a batch from the row numbers that were picked from each task set."""
        return cls(batch_id, [(name, _format_ranges(rows)) for name, rows in picks.items()], kind)

    def origin(self, rewound: int | None = None) -> Origin:
        return Origin(self.sets, self.stage, self.epochs, rewound)

    def rows(self) -> Iterator[tuple[str, int]]:
        """Yield the task set's name and the row number of each task, in order."""
        for name, ranges in self.sets:
            for span in ranges.split():
                first, _, last = span.partition("-")
                yield from ((name, row) for row in range(int(first), int(last or first) + 1))


def _format_ranges(rows: Iterable[int]) -> str:
    """Write row numbers compactly, as `0-15 20`, keeping their order."""
    ranges: list[list[int]] = []
    for row in rows:
        if ranges and ranges[-1][1] == row - 1:
            ranges[-1][1] = row
        else:
            ranges.append([row, row])
    return " ".join(f"{first}-{last}" if last > first else str(first) for first, last in ranges)


class FeederState(msgspec.Struct):
    """The feeder's progress through its stages, task sets and evals."""

    latest_iteration: int = 0
    """The number of the last training batch that was planned."""
    taskset_states: list[SetState] = []
    open: list[PlannedBatch] = []
    """The batches that are not known to be finished and archived, oldest first."""
    stage: int = 0
    stage_start: int = 0
    """The number of steps that came before the current stage."""
    stage_first_batch: int = 1
    position: int = 0
    """The journal position up to which the selectors have been given feedback."""
    evaluated: int | None = None
    """The version of the weights for which the last eval was planned."""
    ended_at: int | None = None
    """The number of tasks that had been submitted when the feeder finished.

    A restore that recovers exactly this many marks the end of the data again.
    """
    rewound: int = 0
    """The position of the latest `Rewound` record that this state takes account of."""

    @classmethod
    def of(cls, saved: Mapping[str, Any] | None, folder: Path) -> Self:
        """Return the state in the checkpoint of the run in `folder`, or a new feeder's if there is none."""
        try:
            return msgspec.convert(saved or {}, cls)
        except msgspec.ValidationError as error:
            raise DamagedError(f"the explorer checkpoint in {folder} is damaged: {error}") from None
