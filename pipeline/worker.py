"""Takes whole groups from the results stream and gives each its outcome. Any number may share the stream.

A result stays in the stream until its verdict, so a worker's death loses nothing. Groups that need no waiting are
settled in batches; each of the others is worked on by itself, and holds up none of them.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from rollstream.config import Config
from rollstream.pipeline.operators.chain import Chain
from rollstream.pipeline.raw import RawCopy
from rollstream.pipeline.scoring.rewards import Scoring
from rollstream.pipeline.verdicts import Decision, dead, decide
from rollstream.store import Store
from rollstream.store.tasks.results import Result
from rollstream.util.aio import cancel, race
from rollstream.wire.failure import Failure, FailureError

_BATCH = 64
ABANDONED_AFTER = 2.0
# A result's first strike is for being abandoned, as all in a dead worker's hands are. Any more are for crashes while
# it was the one suspect being worked on.
_MAX_CRASH_COUNT = 3


class Worker:
    def __init__(self, config: Config, store: Store, name: str, models: object = None) -> None:
        self._results, self._name, self._most = store.results, name, config.pipeline.max_groups
        self._scoring, self._chain = Scoring(config, store, models), Chain(config, models)
        self._rule = partial(decide, config, self._chain, RawCopy(config.dir) if config.pipeline.save_raw else None)
        self._held: set[str] = set()
        self._working: dict[str, asyncio.Task[None]] = {}
        self._backlog: deque[tuple[str, int]] = deque()
        """Ids and strikes of the results that there is no room for yet. Their payloads stay in Redis."""
        self._suspect = asyncio.Lock()
        self._failure: asyncio.Future[None] = asyncio.Future()

    async def run(self) -> None:
        scorers = [self._scoring.scorers.run()] if self._scoring.scorers else []
        try:
            await race(self._take_new(), self._take_abandoned(), self._hold(), self._failure, *scorers)
        finally:
            self._backlog.clear()
            await cancel(*self._working.values())

    def report(self) -> dict[str, Any]:
        jobs = len(self._scoring.scorers.waiting) if self._scoring.scorers else 0
        return {"groups": len(self._held), "jobs": jobs, "operators": self._chain.accounts()}

    async def _take_new(self) -> None:
        while True:
            rulings = []
            for result in await self._results.take(self._name, _BATCH, wait=5):
                try:
                    group = result.group()
                    if self._scoring.needed(group) or (group.kind == "train" and not self._chain.quick):
                        self._begin(result.id, 0, result)
                    else:
                        rulings.append(await self._rule(result, group))
                except Exception as error:
                    rulings.append(dead(result, error))
            if rulings:
                await self._results.finish(rulings)

    async def _take_abandoned(self) -> None:
        while True:
            found = await self._results.reclaim(self._name, ABANDONED_AFTER, _BATCH)
            for result_id in found:
                if result_id not in self._held:
                    if not (crash_count := await self._results.crash_count(result_id)):
                        await self._results.set_crash_count(self._name, result_id, 1)
                    self._begin(result_id, crash_count)
            if not found:
                await asyncio.sleep(ABANDONED_AFTER / 2)

    async def _hold(self) -> None:
        while True:
            await asyncio.sleep(ABANDONED_AFTER / 4)
            ids = list(self._held)
            for settled in set(ids) - await self._results.hold(self._name, ids):
                if task := self._working.get(settled):  # Another worker was first.
                    task.cancel()

    def _begin(self, result_id: str, crash_count: int, result: Result | None = None) -> None:
        self._held.add(result_id)
        if len(self._working) < self._most:
            task = self._working[result_id] = asyncio.create_task(self._work(result_id, crash_count, result))
            task.add_done_callback(partial(self._ended, result_id))
        else:
            self._backlog.append((result_id, crash_count))

    def _ended(self, result_id: str, task: asyncio.Task[None]) -> None:
        self._held.discard(result_id)
        self._working.pop(result_id, None)
        if not task.cancelled() and (error := task.exception()) and not self._failure.done():
            self._failure.set_exception(error)
        if self._backlog:
            self._begin(*self._backlog.popleft())

    async def _work(self, result_id: str, crash_count: int, result: Result | None) -> None:
        if result := result or await self._results.get(result_id):
            try:
                ruling = await self._judge(result, crash_count)
            except Exception as error:
                ruling = dead(result, error)
            await self._results.finish([ruling])

    async def _judge(self, result: Result, crash_count: int) -> Decision:
        if crash_count >= _MAX_CRASH_COUNT:
            raise FailureError(
                Failure(f"{crash_count + 1} pipeline workers died on it: an operator or a reward may crash the process")
            )
        group = result.group()
        values = await self._scoring.on_scorers(group)
        async with self._watched(result, crash_count):
            await self._scoring.here(group, values)
            return await self._rule(result, group)

    @asynccontextmanager
    async def _watched(self, result: Result, crash_count: int) -> AsyncIterator[None]:
        """Suspects take turns, each with a strike noted beforehand that stands only if the process dies."""
        if not crash_count:
            yield
            return
        async with self._suspect:
            await self._results.set_crash_count(self._name, result.id, crash_count + 1)
            yield
            await self._results.set_crash_count(self._name, result.id, crash_count)
