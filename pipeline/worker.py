"""The worker takes whole groups from the results stream and gives each its outcome.

Any number of workers may share the stream. A result stays in it until its verdict, so a worker's death loses nothing.
Groups that need no waiting are settled in batches. Each other group gets its own task, so that it delays none of them.
Those tasks are bounded by count and by bytes, and the results beyond that wait in Redis.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rollstream.config import Config
from rollstream.pipeline.budget import ByteBudget
from rollstream.pipeline.operators.chain import Chain
from rollstream.pipeline.raw import RawCopy
from rollstream.pipeline.scoring.rewards import Scoring
from rollstream.pipeline.verdicts import Decision, dead, decide
from rollstream.store import Store
from rollstream.store.blobs.blobs import BlobGoneError
from rollstream.store.blobs.reference import SCRIPT_BYTES
from rollstream.store.tasks.results import Result
from rollstream.util.aio import cancel, race
from rollstream.wire.codec import copied_bytes
from rollstream.wire.failure import Failure, FailureError

_BATCH_SIZE = 64
MAX_BYTES = 256 << 20
"""The bytes of groups in memory at which a worker starts no more. It takes larger groups singly, beside those."""
ABANDONED_AFTER = 2.0
"""Seconds after which a result whose claim has not been renewed may be taken over."""
_MAX_CRASH_COUNT = 3
"""The crash count at which a result is dead-lettered.

The count becomes 1 when a result is abandoned, as all of a dead worker's are, which makes it a suspect. It rises
further only if a worker crashes while this is the one suspect being processed.
"""


@dataclass
class _Queue:
    """Claimed results that wait in Redis for their turn, and the room that is left for those in memory."""

    free_groups: int
    free_bytes: int
    waiting: deque[tuple[str, int, int]] = field(default_factory=deque)
    """The id, crash count and size of each result."""

    @property
    def has_room(self) -> bool:
        return self.free_groups > 0 and self.free_bytes > 0

    def use(self, groups: int, size: int) -> None:
        self.free_groups -= groups
        self.free_bytes -= size


class Worker:
    """One consumer of the results stream, which scores groups, applies the operators and records the verdicts."""

    def __init__(self, config: Config, store: Store, name: str, models: object = None) -> None:
        self._results, self._name = store.results, name
        self._scoring, self._chain = Scoring(config, store, models), Chain(config, models)
        self._decide = partial(decide, config, self._chain, RawCopy(config.dir) if config.pipeline.save_raw else None)
        # A user's operator or reward could write to a loaded blob, as torch can, and so hide a difference from it.
        has_rewards = any(part.where == "pipeline" for parts in config.reward.values() for part in parts)
        self._may_revise_blobs = self._chain.runs_inline and not has_rewards
        self._claimed: set[str] = set()
        self._working: dict[str, asyncio.Task[None]] = {}
        self._small, self._large = _Queue(config.pipeline.max_groups, MAX_BYTES), _Queue(1, MAX_BYTES)
        self._copies = ByteBudget(MAX_BYTES)
        """The arrays that decoding has copied, which may be many times the size of their groups."""
        self._suspect_lock = asyncio.Lock()
        self._failure: asyncio.Future[None] = asyncio.Future()

    async def run(self) -> None:
        scorers = [self._scoring.scorers.run()] if self._scoring.scorers else []
        try:
            await race(self._take_new(), self._take_abandoned(), self._renew_claims(), self._failure, *scorers)
        finally:
            self._small.waiting.clear()
            self._large.waiting.clear()
            await cancel(*self._working.values())

    def report(self) -> dict[str, Any]:
        """Return the worker's `detail` for `status`."""
        jobs = len(self._scoring.scorers.pending) if self._scoring.scorers else 0
        return {"groups": len(self._claimed), "jobs": jobs, "operators": self._chain.stats()}

    async def _take_new(self) -> None:
        """Read new results. Settle those that need no waiting as a batch, and schedule the others."""
        while True:
            decisions, size = [], 0
            for result in await self._results.take(self._name, _BATCH_SIZE, wait=5):
                if decision := await self._decide_or_schedule(result):
                    decisions.append(decision)
                    if (size := size + result.size) >= SCRIPT_BYTES:
                        await self._results.finish(decisions)
                        decisions, size = [], 0
            if decisions:
                await self._results.finish(decisions)

    async def _decide_or_schedule(self, result: Result) -> Decision | None:
        try:
            if result.loaded:
                group = result.group()
                if not self._scoring.needed(group) and (group.kind != "train" or self._chain.runs_inline):
                    return await self._decide(result, group)
        except Exception as error:
            return dead(result, error)
        self._schedule(result, 0)
        return None

    async def _take_abandoned(self) -> None:
        """Take over and schedule the results whose claims nobody has renewed."""
        while True:
            found = await self._results.reclaim(self._name, ABANDONED_AFTER, _BATCH_SIZE)
            for result_id in found:
                if result_id not in self._claimed and (result := await self._results.get(result_id)):
                    if not (crash_count := await self._results.crash_count(result_id)):
                        await self._results.set_crash_count(self._name, result_id, 1)
                    self._schedule(result, crash_count)
            if not found:
                await asyncio.sleep(ABANDONED_AFTER / 2)

    async def _renew_claims(self) -> None:
        """Keep this worker's results from being taken over, and stop work on any that have been settled."""
        while True:
            await asyncio.sleep(ABANDONED_AFTER / 4)
            ids = list(self._claimed)
            for settled in set(ids) - await self._results.renew_claim(self._name, ids):
                if task := self._working.get(settled):  # Another worker settled it first.
                    task.cancel()

    def _schedule(self, result: Result, crash_count: int) -> None:
        """Process a result in a task of its own, now or once there is room for it."""
        self._claimed.add(result.id)
        queue = self._large if (size := result.size) > MAX_BYTES else self._small
        if queue.has_room:
            self._start(queue, result.id, crash_count, size, result)
        else:
            queue.waiting.append((result.id, crash_count, size))

    def _start(self, queue: _Queue, result_id: str, crash_count: int, size: int, result: Result | None = None) -> None:
        queue.use(1, size)
        task = self._working[result_id] = asyncio.create_task(self._process(result_id, crash_count, result))
        task.add_done_callback(partial(self._on_done, queue, result_id, size))

    def _on_done(self, queue: _Queue, result_id: str, size: int, task: asyncio.Task[None]) -> None:
        self._claimed.discard(result_id)
        self._working.pop(result_id, None)
        if not task.cancelled() and (error := task.exception()) and not self._failure.done():
            self._failure.set_exception(error)
        queue.use(-1, -size)
        while queue.waiting and queue.has_room:
            self._start(queue, *queue.waiting.popleft())

    async def _process(self, result_id: str, crash_count: int, result: Result | None) -> None:
        if result := result or await self._results.get(result_id):
            try:
                result = await self._load(result, crash_count)
                decision = await self._score_and_decide(result, crash_count)
            except BlobGoneError:
                return  # Another worker has settled the result, or Redis has rolled back to before its commit.
            except Exception as error:
                decision = dead(result, error)
            if self._may_revise_blobs:
                await self._results.finish_loaded(result, *decision)
            else:
                await self._results.finish([decision])

    async def _load(self, result: Result, crash_count: int) -> Result:
        if crash_count >= _MAX_CRASH_COUNT:
            raise FailureError(
                Failure(f"{crash_count + 1} pipeline workers died on it: an operator or a reward may crash the process")
            )
        # A group that is too large for the worker's memory ends the process while it is loaded or decoded.
        async with self._counting_crashes(result, crash_count):
            return await self._results.load(result)

    async def _score_and_decide(self, result: Result, crash_count: int) -> Decision:
        if copied := sum(map(copied_bytes, result.parts)):
            await self._copies.wait_for_room()
        with self._copies.holding(copied):
            async with self._counting_crashes(result, crash_count):
                group = result.group()
            values = await self._scoring.score_remotely(group, result)
            async with self._counting_crashes(result, crash_count):
                await self._scoring.score_locally(group, values)
                return await self._decide(result, group)

    @asynccontextmanager
    async def _counting_crashes(self, result: Result, crash_count: int) -> AsyncIterator[None]:
        """Process suspects one at a time, so that a crash counts against the right result.

        The crash count is raised beforehand and restored afterwards, so the increase remains if the process dies.
        """
        if not crash_count:
            yield
            return
        async with self._suspect_lock:
            await self._results.set_crash_count(self._name, result.id, crash_count + 1)
            yield
            await self._results.set_crash_count(self._name, result.id, crash_count)
