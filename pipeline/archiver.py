"""Moves the log from Redis to the archive, whether or not anyone reads it. A file comes first, then the trim.

As the one service that is sure to see the run's folder, it also restores a Redis that has lost the run, mirrors the
checkpoints, and holds admission while there is no room.
"""

import asyncio
import logging
import time

from rollstream.config import Config
from rollstream.store import Store, capacity
from rollstream.store.log.archive import Archive
from rollstream.store.log.streams import Mark
from rollstream.store.recovery.checkpoints import FILES, Checkpoint
from rollstream.store.recovery.restore import restore_if_needed
from rollstream.store.recovery.resume import check_archive, resume
from rollstream.util.logs import about
from rollstream.wire.journal import Outcome, Record

log = logging.getLogger(__name__)

_FILE_BYTES = 32 << 20
_FILE_RECORDS = 8192
_PAGE = 128
_LOOK_EVERY = 0.25
_IDLE_AFTER, _IDLE_LOOK_EVERY = 5.0, 2.0
_RETRY_AFTER = 1.0


class Archiver:
    def __init__(self, config: Config, store: Store) -> None:
        self._config, self._store, self._log, self._archive = config, store, store.log, Archive(config.dir)
        self._every = config.pipeline.archive_every
        self._full = min(_FILE_BYTES, config.pipeline.max_bytes // 2)
        self._written = Mark()
        self._failure: str | None = None
        self._short = False
        self._looked = self._tidied = -float("inf")

    async def run(self) -> None:
        await resume(self._store, self._config, owns_folder=True)
        request, last = b"0-0", time.monotonic()
        seen, stirred = 0, last
        while True:
            await self._look_around()
            wanted, size = await self._log.archive_due()
            now = time.monotonic()
            if size != seen or self._short:
                seen, stirred = size, now
            if not (wanted or size >= (1 if self._short else self._full) or now - last >= self._every):
                wait = _LOOK_EVERY if now - stirred < _IDLE_AFTER else _IDLE_LOOK_EVERY
                request = await self._log.archive_request(request, min(wait, last + self._every - now))
                continue
            try:
                if await self.write_one() < _FILE_RECORDS:
                    last = time.monotonic()
                self._failure = None
            except OSError as error:
                self._failure = f"cannot write to {self._archive.folder}: {error.strerror or error}"
                await self._check_room()
                await asyncio.sleep(_RETRY_AFTER)

    async def _look_around(self) -> None:
        if (now := time.monotonic()) - self._looked >= _LOOK_EVERY:
            self._looked = now
            await restore_if_needed(self._store, self._config, self._archive)
            await self._check_room()
        if now - self._tidied >= self._every:
            self._tidied = now
            await asyncio.to_thread(self._archive.sweep)
            for name in FILES:
                await Checkpoint(self._store.client, self._config.dir, name).mirror()

    async def _check_room(self) -> None:
        disk = self._failure or capacity.lack_of_disk(self._config.dir)
        memory = await capacity.lack_of_memory(self._store.client)
        self._short = bool(disk or memory)
        if await capacity.declare(self._store.client, disk, memory):
            if self._short:
                log.error("%s. Admission is held until there is room, and nothing is lost", disk or memory)
            else:
                log.info("there is room again")

    async def write_one(self) -> int:
        """Archive one file's worth. Returns how many records that was."""
        guard, start = self._store.client.rollback_guard(), await self._log.archived()
        if start != self._written:
            await check_archive(self._store, self._archive)
        # The file is there already where a rival wrote it, or we did and died before telling Redis.
        if not (segment := self._archive.at(start)):
            records = await self._gather(start.position)
            kept = [record for record in records if isinstance(record, Outcome) and record.size]
            payloads: dict[int, bytes] = {}
            for index in range(0, len(kept), _PAGE):
                payloads |= await self._log.payloads(kept[index : index + _PAGE])
            # After an outage, the records and the groups may be of two different histories.
            whole = len(payloads) == len(kept) and not guard.tripped
            if not records or not whole or await self._log.archived() != start:
                return 0
            segment = await asyncio.to_thread(self._archive.write, start, records, payloads)
        await self._log.mark_archived(start.position, segment.end, segment.records)
        # Here, since every death passes through the journal, whichever service gave the verdict.
        for record in segment.records:
            if isinstance(record, Outcome) and record.outcome == "dead":
                log.error("the task is dead: %s", record.reason, extra=about(record.batch, record.task_id))
        self._written = segment.end
        return len(segment.records)

    async def _gather(self, after: int) -> list[Record]:
        records, size = await self._log.records(after, _FILE_RECORDS, whole=True), 0
        for index, record in enumerate(records):
            size += record.size + len(record.payload) if isinstance(record, Outcome) else 0
            if size >= _FILE_BYTES:
                return records[: index + 1]
        return records
