"""Moves the log from Redis to the archive, whether or not anyone reads it. A file comes first, then the trim."""

import asyncio
import logging
import time

from rollstream.config import Config
from rollstream.logs import about
from rollstream.store import Store
from rollstream.store.archive import Archive
from rollstream.wire.journal import Outcome, Record

log = logging.getLogger(__name__)

_FILE_BYTES = 32 << 20
_FILE_RECORDS = 8192
_PAGE = 128


class Archiver:
    def __init__(self, config: Config, store: Store) -> None:
        self._log, self._archive = store.log, Archive(config.dir)
        self._every = config.pipeline.archive_every
        self._full = min(_FILE_BYTES, config.pipeline.max_bytes // 2)

    async def run(self) -> None:
        request, last = b"0-0", time.monotonic()
        while True:
            wanted, size = await self._log.archive_due()
            if not (wanted or size >= self._full or time.monotonic() - last >= self._every):
                request = await self._log.archive_request(request, wait=0.25)
                continue
            try:
                if await self.write_one() < _FILE_RECORDS:
                    last = time.monotonic()
            except OSError as error:
                log.error("cannot write the archive, so Redis keeps all and admission will pause: %s", error)
                await asyncio.sleep(5)

    async def write_one(self) -> int:
        """Archive one file's worth. Returns how many records that was."""
        start = await self._log.archived()
        # The file is there already where a rival wrote it, or we did and died before telling Redis.
        if not (segment := self._archive.at(start)):
            records = await self._gather(start.position)
            kept = [record for record in records if isinstance(record, Outcome) and record.size]
            payloads: dict[int, bytes] = {}
            for index in range(0, len(kept), _PAGE):
                payloads |= await self._log.payloads(kept[index : index + _PAGE])
            if not records or await self._log.archived() != start:
                return 0
            segment = await asyncio.to_thread(self._archive.write, start, records, payloads)
        await self._log.mark_archived(start.position, segment.end, segment.records)
        # Here, since every death passes through the journal, whichever service gave the verdict.
        for record in segment.records:
            if isinstance(record, Outcome) and record.outcome == "dead":
                log.error("the task is dead: %s", record.reason, extra=about(record.batch, record.task_id))
        return len(segment.records)

    async def _gather(self, after: int) -> list[Record]:
        records, size = await self._log.records(after, _FILE_RECORDS), 0
        for index, record in enumerate(records):
            size += record.size if isinstance(record, Outcome) else 0
            if size >= _FILE_BYTES:
                return records[: index + 1]
        return records
