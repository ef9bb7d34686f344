"""The archiver moves the log from Redis to files, whether or not anyone reads it.

A file is written before its records are trimmed from Redis. As the one service that is sure to see the run's folder,
the archiver also restores a Redis that has lost the run, mirrors the checkpoints, and pauses admission while the disk
or Redis is full. It also deletes the blobs that nothing refers to.
"""

import asyncio
import logging
import time
from collections.abc import Iterator, Mapping, Sequence

from rollstream.cluster.identity import read_stamp
from rollstream.config import Config
from rollstream.monitoring.data_quality import WarningLog
from rollstream.store import Store, capacity
from rollstream.store.blobs.blobs import BlobGoneError
from rollstream.store.blobs.reference import Reference
from rollstream.store.log.archive import FILE_BYTES, FILE_RECORDS, Archive, Segment, first_file
from rollstream.store.log.streams import Mark
from rollstream.store.recovery.checkpoints import FILES, Checkpoint
from rollstream.store.recovery.restore import restore_if_needed
from rollstream.store.recovery.resume import check_archive, resume
from rollstream.util.aio import race
from rollstream.util.logs import about
from rollstream.wire.journal import Outcome, Record

log = logging.getLogger(__name__)

_PAYLOADS_PER_READ = 128
_POLL_INTERVAL = 0.25
_IDLE_POLL_INTERVAL = 2.0
_IDLE_AFTER = 5.0
"""Seconds without a change in the unarchived bytes after which the archiver polls less often."""
_RETRY_AFTER = 1.0
_MEASURE_INTERVAL = 2.0


class Archiver:
    """Writes the journal and its groups to the archive, one file at a time."""

    def __init__(self, config: Config, store: Store) -> None:
        self._config, self._store, self._log, self._archive = config, store, store.log, Archive(config.dir)
        self._interval = config.pipeline.archive_every
        # Groups may have only a quarter of `max_bytes`, and a file is written before they fill that.
        self._flush_bytes = min(FILE_BYTES, config.pipeline.max_bytes // 8)
        self._written = Mark()
        self._warnings = WarningLog(store)
        self._write_error: str | None = None
        self._out_of_space = False
        self._checked_at = self._measured_at = self._swept_at = -float("inf")

    async def run(self) -> None:
        """Write a file on request, when enough bytes are waiting, when space is short, and every `archive_every`."""
        await resume(self._store, self._config, owns_folder=True)
        request, flushed_at = b"0-0", time.monotonic()
        last_size, active_at = 0, flushed_at
        while True:
            await self._maintain()
            wanted, size = await self._log.archive_due()
            now = time.monotonic()
            if size != last_size or self._out_of_space:
                last_size, active_at = size, now
            enough = 1 if self._out_of_space else self._flush_bytes
            if not (wanted or size >= enough or now - flushed_at >= self._interval):
                wait = _POLL_INTERVAL if now - active_at < _IDLE_AFTER else _IDLE_POLL_INTERVAL
                request = await self._log.archive_request(request, min(wait, flushed_at + self._interval - now))
                continue
            try:
                if await self.write_one() < FILE_RECORDS:
                    flushed_at = time.monotonic()
                self._write_error = None
            except OSError as error:
                self._write_error = f"cannot write to {self._archive.folder}: {error.strerror or error}"
                await self._check_capacity()
                await asyncio.sleep(_RETRY_AFTER)

    async def _maintain(self) -> None:
        """Do whichever periodic jobs are due: restore Redis, check capacity, clean up, mirror checkpoints."""
        if (now := time.monotonic()) - self._checked_at >= _POLL_INTERVAL:
            self._checked_at = now
            await restore_if_needed(self._store, self._config, self._archive)
            await self._check_capacity()
        await self._store.blobs.collect()
        if now - self._measured_at >= _MEASURE_INTERVAL:
            self._measured_at = now
            await capacity.measure_other_bytes(self._store.client, self._config)
        if now - self._swept_at >= self._interval:
            self._swept_at = now
            await asyncio.to_thread(self._archive.sweep)
            for name in FILES:
                await Checkpoint(self._store.client, self._config.dir, name).mirror()

    async def _check_capacity(self) -> None:
        """Record in Redis whether the disk or Redis's memory is full, which pauses admission, and log any change."""
        disk = self._write_error or capacity.lack_of_disk(self._config.dir)
        memory = await capacity.lack_of_memory(self._store.client)
        self._out_of_space = bool(disk or memory)
        if await capacity.record_full(self._store.client, disk, memory):
            if self._out_of_space:
                log.error("%s. Admission is paused until space is freed, and nothing is lost", disk or memory)
            else:
                log.info("there is free space again, so admission resumes")

    async def write_one(self) -> int:
        """Archive the next file's worth of records, and return their number."""
        guard, start = self._store.client.rollback_guard(), await self._log.archived()
        if start != self._written:
            await check_archive(self._store, self._archive)
        # The file exists already if another archiver wrote it, or if one wrote it and died before telling Redis.
        if not (segment := self._archive.at(start)):
            records = first_file(await self._log.records(start.position, FILE_RECORDS, whole=True))
            kept = [record for record in records if isinstance(record, Outcome) and record.size]
            payloads: dict[int, bytes] = {}
            for index in range(0, len(kept), _PAYLOADS_PER_READ):
                payloads |= await self._log.payloads(kept[index : index + _PAYLOADS_PER_READ])
            # After an outage, the records and the groups may be of two different histories.
            whole = len(payloads) == len(kept) and not guard.tripped
            if not records or not whole or await self._log.archived() != start:
                return 0
            try:
                segment = await self._write(start, records, payloads)
            except BlobGoneError:  # Another archiver has written the file, or Redis has rolled back.
                return 0
        # Dead tasks are logged here, since each passes through the journal, whichever service gave the verdict.
        for record in segment.records:
            if isinstance(record, Outcome) and record.outcome == "dead":
                log.error("the task is dead: %s", record.reason, extra=about(record.batch, record.task_id))
        await self._warnings.update()
        # If the run's folder has just been moved, the file went into a new one, and Redis must keep these records.
        if not read_stamp(self._config.dir):
            raise FileNotFoundError("the run's folder has been moved, or has lost its folder.json: start the run again")
        await self._log.mark_archived(start.position, segment.end, segment.records)
        self._written = segment.end
        return len(segment.records)

    async def _write(self, start: Mark, records: Sequence[Record], payloads: Mapping[int, bytes]) -> Segment:
        """Write a file in a thread, which fetches each blob through the event loop, a piece at a time."""
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        async def give_up_when_ended() -> None:
            await ended.wait()
            raise BlobGoneError

        def pieces(reference: Reference) -> Iterator[bytes]:
            source = self._store.blobs.pieces(reference)
            while piece := asyncio.run_coroutine_threadsafe(
                race(give_up_when_ended(), anext(source, None)), loop
            ).result():
                yield piece

        groups = {
            position: pieces(reference) if (reference := Reference.parse(payload)) else payload
            for position, payload in payloads.items()
        }
        try:
            return await asyncio.to_thread(self._archive.write, start, records, groups)
        finally:
            # A thread cannot be cancelled, and must not wait for Redis once the archiver has stopped.
            ended.set()
