"""Indexes the run that a fork was made from, for the charts to draw under the fork's own curves."""

import asyncio
from pathlib import Path

from rollstream.errors import FormatError, UnavailableError
from rollstream.store.log.archive import Archive
from rollstream.store.log.history import History
from rollstream.store.recovery.checkpoints import peek_config
from rollstream.store.recovery.resume import EARLIER
from rollstream.ui.index.outcomes import IndexFailedError, OutcomeIndex
from rollstream.wire.journal import Parent, Record

_RECORDS_PER_CALL = 512


def id_in_folder(folder: Path) -> str | None:
    """Return the id of the run that a folder holds, or None if it holds none or cannot be read."""
    return peek_config(folder).get("run_id")


async def add_in_parts(index: OutcomeIndex, records: list[Record]) -> None:
    """Add records to an index a few at a time, so that requests are answered in between."""
    for start in range(0, len(records), _RECORDS_PER_CALL):
        await index.call(OutcomeIndex.add, records[start : start + _RECORDS_PER_CALL])


class ParentRun:
    """A fork's parent. Up to the fork its records are the fork's own, and the later ones are in its archive."""

    def __init__(self, parent: Parent, step: int, fork_position: int, pass_reward: float) -> None:
        self.name, self.step, self.fork_position = parent.name, step, fork_position
        self.index = OutcomeIndex(pass_reward)
        self.note = ""
        """Why the parent's curves may end early, or do not meet the fork's."""
        self._id, self._folder = parent.id, Path(parent.dir)
        self._found_in, self._archive = self._folder, Archive(self._folder)

    async def catch_up(self, fork_history: History) -> None:
        """Index what the parent has archived since the last call. Its folder is only read."""
        try:
            while self.index.position < self.fork_position - 1:
                records = await fork_history.records(self.index.position)
                await add_in_parts(self.index, [record for record in records if record.position < self.fork_position])
            while records := await asyncio.to_thread(self._later_records):
                await add_in_parts(self.index, records)
            self.note = self._note_on_rewinds()
        except IndexFailedError:
            raise
        except (OSError, FormatError, UnavailableError) as error:
            self.note = f"The curves of the parent {self.name!r} may end early: {error}"

    def _note_on_rewinds(self) -> str:
        steps = [rewound.step for rewound, _ in self.index.rewinds if rewound.position >= self.fork_position]
        if (step := min(steps, default=self.step)) >= self.step:
            return ""
        return (
            f"The parent {self.name!r} has since gone back to step {step}, so its curves are not of the steps"
            " that this run was forked from."
        )

    def _later_records(self) -> list[Record]:
        if id_in_folder(self._found_in) != self._id:
            # A fresh start moves the parent into one of the folders of earlier runs.
            folders = (self._folder, *self._folder.glob(f"{EARLIER}/[0-9]*"))
            if not (found := next((folder for folder in folders if id_in_folder(folder) == self._id), None)):
                raise UnavailableError(f"it is no longer in {self._folder}")
            self._found_in, self._archive = found, Archive(found)
        segment = self._archive.find("position", self.index.position + 1)
        return [record for record in segment.records if record.position > self.index.position] if segment else []
