"""The runner fills its slots from the leases that it is given, and keeps each result until Redis has it."""

import asyncio
import time
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

from rollstream.cluster.actors import Heartbeat, RunnerApi, Supervised
from rollstream.cluster.handles import Directory
from rollstream.cluster.ids import ActorId
from rollstream.config import Config
from rollstream.runners.attempt import Attempt, permanent_failure
from rollstream.runners.calls import CallHandler
from rollstream.runners.engine_clients import EngineClients
from rollstream.runners.executor import Executor
from rollstream.runners.journal_writer import JournalWriter
from rollstream.runners.outbox import Outbox
from rollstream.runners.sample import Sample
from rollstream.store import Store
from rollstream.util.aio import cancel, race, wait_for
from rollstream.util.private_random import redirect_global_functions
from rollstream.wire.calls import Answer, Call
from rollstream.wire.codec import Payload
from rollstream.wire.leases import Change, Commit, Lease, Pool, pool_slots

_MAX_REPORTED_ATTEMPTS = 8
SAVE_AFTER = 2.0
"""Seconds for which a sample runs before anything of it is saved, so that a short one costs no extra write."""
SAVE_EVERY = 0.5
_SAVE_EVERY_DRAINING = 0.1


class Runner(Supervised, RunnerApi):
    """The object inside a runner's actor. `RunnerApi` describes its methods."""

    def __init__(self, actor_id: ActorId, config: Config, directory: Directory) -> None:
        super().__init__()
        self._config = config
        self._store = Store(config.redis, config.name, retry_timeout=None)
        self._models = EngineClients(actor_id, directory, config)
        if config.environment:
            redirect_global_functions()
        self._load_executor = partial(Executor, config, self._store, actor_id)
        self._starting: asyncio.Task[Executor] | None = None
        self._committer: asyncio.Task[None] | None = None
        self._call_handler: CallHandler | None = None
        self._epoch = 0
        self._slots = pool_slots(config.runners.slots)
        self._free_slots = dict(self._slots)
        self._attempts: dict[str, Attempt] = {}
        self._queues = {pool: deque[Attempt]() for pool in self._slots}
        self._outbox = Outbox(self._commit, self._take_progress)
        self._journals = JournalWriter(self._store.journals)
        self._committing: set[str] = set()
        """The tokens of the attempts that have an early commit in the outbox."""
        self._progressed: set[str] = set()
        """The tokens of the running attempts whose progress the scheduler has yet to hear of."""
        self._unreported = self._served = 0
        self._draining, self._save_now = False, asyncio.Event()

    async def start(self) -> None:
        self._starting = self._starting or asyncio.create_task(asyncio.to_thread(self._load_executor))
        executor = await asyncio.shield(self._starting)
        self._call_handler = self._call_handler or CallHandler(self._config)
        if not self._committer:
            loops = self._outbox.run(), self._journals.run(), self._save_forever(), executor.run_background_tasks()
            self._committer = asyncio.create_task(race(*loops))

    async def answer(self, call: Call) -> Answer:
        await self.start()
        assert self._call_handler is not None
        return await self._call_handler.answer(call)

    async def use_engines(self, engines: Mapping[str, Collection[ActorId]]) -> bool:
        return all([await client.use(engines.get(model, ())) for model, client in self._models.items()])

    async def adopt(self, epoch: int) -> dict[str, int]:
        self._epoch = max(self._epoch, epoch)
        running = {token: attempt.left for token, attempt in self._attempts.items()}
        return dict.fromkeys(self._outbox.tokens(), 0) | running

    async def assign(self, epoch: int, leases: Sequence[Lease]) -> None:
        assert self._starting is not None
        if epoch < self._epoch:
            return
        for lease in leases:
            models = self._models.for_lease(lease)
            try:
                executor = self._starting.result()
                attempt = Attempt(lease, executor, models, self._config, self._journals, self._on_sample_end)
            except Exception as error:
                self._outbox.put(*permanent_failure(lease, error))
            else:
                self._attempts[lease.token] = attempt
                self._queues[lease.pool].append(attempt)
        for pool in self._slots:
            self._fill_slots(pool)

    async def stop(self, epoch: int, tokens: Sequence[str]) -> None:
        if epoch >= self._epoch:
            for attempt in [self._attempts[token] for token in tokens if token in self._attempts]:
                attempt.stop()

    async def drain(self) -> None:
        self._draining = True
        self._save_now.set()

    def report(self) -> dict[str, Any]:
        if self._committer and self._committer.done():
            self._committer.result()
        self._outbox.check()
        return {
            "running": sum(self._slots.values()) - sum(self._free_slots.values()),
            "leases": len(self._attempts),
            "served": self._served,
            "engines": {model: list(map(str, client.connected)) for model, client in self._models.items()},
            "oldest": [attempt.report() for attempt in islice(self._attempts.values(), _MAX_REPORTED_ATTEMPTS)],
        }

    def describe(self) -> Heartbeat:
        heartbeat, attempts = super().describe(), self._attempts
        heartbeat.engine_crashes = {token: each for token, each in self._models.crashes().items() if token in attempts}
        heartbeat.unopened = [token for token, attempt in attempts.items() if attempt.unopened]
        return heartbeat

    async def close(self) -> None:
        for queue in self._queues.values():
            queue.clear()
        if self._committer:
            await cancel(self._committer)
        await self.stop(self._epoch, list(self._attempts))
        if self._committer and self._starting:
            await self._starting.result().close()
        for client in self._models.values():
            client.close()
        await self._store.close()

    def _fill_slots(self, pool: Pool) -> None:
        while self._free_slots[pool] and (queue := self._queues[pool]):
            if queue[0].start_next():
                self._free_slots[pool] -= 1
            else:
                queue.popleft()

    def _on_sample_end(self, attempt: Attempt, sample: Sample) -> None:
        self.leaving |= sample.stuck
        self._served += 1
        self._unreported += 1
        if attempt.left:
            self._progressed.add(attempt.lease.token)
        elif attempt.lease.token not in self._committing:
            self._end_attempt(attempt)
        # A slice waits for its slowest sample, so the scheduler must also hear of slots that come free before that.
        if self._unreported * 8 >= self._config.runners.slots:
            self._outbox.report_progress()
        if sample.started:
            self._free_slots[attempt.lease.pool] += 1
            self._fill_slots(attempt.lease.pool)

    def _end_attempt(self, attempt: Attempt) -> None:
        del self._attempts[attempt.lease.token]
        self._progressed.discard(attempt.lease.token)
        self._outbox.put(*attempt.commit())

    async def _save_forever(self) -> None:
        """Save the running attempts every so often: write their journals, and commit the samples that have finished."""
        while True:
            await wait_for(self._save_now, _SAVE_EVERY_DRAINING if self._draining else SAVE_EVERY)
            started_before = time.monotonic() - (0 if self._draining else SAVE_AFTER)
            for token, attempt in list(self._attempts.items()):
                attempt.write_journals(started_before)
                if attempt.check_advanced():
                    self._progressed.add(token)
                    self._outbox.report_progress()
                if token not in self._committing and (early := attempt.commit_early(started_before)):
                    self._committing.add(token)
                    self._outbox.put(*early, partial(self._on_early_commit, attempt, early[0]))

    def _on_early_commit(self, attempt: Attempt, commit: Commit, accepted: bool) -> None:
        self._committing.remove(attempt.lease.token)
        if not attempt.left:
            self._end_attempt(attempt)
        elif commit.failure or not accepted:
            attempt.stop()

    def _take_progress(self) -> list[Change]:
        attempts = [self._attempts[token] for token in self._progressed]
        self._progressed, self._unreported = set(), 0
        return [Change(each.lease.seq, each.lease.index, left=each.left, advanced=each.advanced) for each in attempts]

    async def _commit(self, commits: Sequence[tuple[Commit, Payload]], progress: Sequence[Change]) -> list[bool]:
        if any(commit.failure or commit.resumed for commit, _ in commits):
            # The next attempt must find no journal that this one has cleared, and not run beside what the engine still
            # has of this one.
            await self._journals.flush()
            for client in self._models.values():
                await client.flush()
        return await self._store.leases.commit(commits, progress, int(self._config.pipeline.max_group_bytes))
