"""A reader's checks for a Redis that has gone back in time, as after a failover to a replica that lagged."""

from contextlib import suppress
from pathlib import Path

from rollstream.errors import FencedError, UnavailableError
from rollstream.store.log.archive import Archive
from rollstream.store.log.history import History
from rollstream.store.log.streams import Log
from rollstream.wire.journal import Record, Sealed


class HandedOut:
    """The journal record up to which a reader has handed out data. While the log has it, it has all before it."""

    def __init__(self, log: Log, history: History) -> None:
        self._log, self._history = log, history
        self._last: tuple[Record, str] | None = None

    def reset(self) -> None:
        self._last = None

    async def advance(self, record: Record, what: str) -> None:
        """Check what was handed out so far, and move on to `record`. `what` names the data that it covers."""
        await self.check()
        self._last = record, what

    async def advance_to_head(self, what: str) -> None:
        """Advance to the journal's last record, which covers all that has been read until now."""
        for record in await self._log.records((await self._log.head()).position - 1, 1):
            await self.advance(record, what)

    async def check(self) -> None:
        """Raise FencedError if the log has lost the record, or has another in its place."""
        if not self._last:
            return
        record, what = self._last
        with suppress(UnavailableError):  # The record is in an archive that this process cannot see.
            found = await self._log.records(record.position - 1, 1)
            if found and found[0].position > record.position:
                found = await self._history.records(record.position - 1)
            if not found or found[0].time != record.time:
                raise FencedError(
                    f"Redis has gone back in time and lost {what}, which this reader had handed out: "
                    "go back to the trainer's last checkpoint and load the reader's state from it"
                )


def is_archived(folder: Path | None, step: int, sealed_at: float | None, offset: int) -> bool:
    """Return whether the run's archive has a reader's position, so that a Redis which lacks it will be restored."""
    if not folder or min(step, offset) < 0 or offset > (archive := Archive(folder)).end().offset:
        return False
    if not step:
        return True
    records = segment.records if (segment := archive.find("step", step)) else []
    return any(isinstance(record, Sealed) and (record.step, record.time) == (step, sealed_at) for record in records)
