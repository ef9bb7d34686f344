"""The runner fills its slots from the leases that it is given, and keeps each result until Redis has it."""

import asyncio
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
from rollstream.runners.sample import Sample
from rollstream.store import Store
from rollstream.store.blobs.reference import SCRIPT_BYTES
from rollstream.util.aio import cancel, race
from rollstream.wire.calls import Answer, Call
from rollstream.wire.codec import Payload
from rollstream.wire.leases import Change, Commit, Lease, Pool, pool_slots

_MAX_REPORTED_ATTEMPTS = 8


class Runner(Supervised, RunnerApi):
    """The object inside a runner's actor. `RunnerApi` describes its methods."""

    def __init__(self, actor_id: ActorId, config: Config, directory: Directory) -> None:
        super().__init__()
        self._config = config
        self._store = Store(config.redis, config.name, retry_timeout=None)
        self._models = EngineClients(actor_id, directory, config)
        self._load_executor = partial(Executor, config, self._store, actor_id)
        self._starting: asyncio.Task[Executor] | None = None
        self._committer: asyncio.Task[None] | None = None
        self._call_handler: CallHandler | None = None
        self._epoch = 0
        self._slots = pool_slots(config.runners.slots)
        self._free_slots = dict(self._slots)
        self._attempts: dict[str, Attempt] = {}
        self._queues = {pool: deque[Attempt]() for pool in self._slots}
        self._outbox: deque[tuple[Commit, Payload]] = deque()
        """The commits that Redis has not confirmed, but for the large ones."""
        self._uploads: dict[str, asyncio.Task[None]] = {}
        """By token, the commits that are too large for a batch. Each is sent on its own, and so delays no other."""
        self._progressed: set[str] = set()
        """The tokens of the running attempts whose progress the scheduler has yet to hear of."""
        self._unreported = self._served = 0
        self._commit_due = asyncio.Event()

    async def start(self) -> None:
        self._starting = self._starting or asyncio.create_task(asyncio.to_thread(self._load_executor))
        executor = await asyncio.shield(self._starting)
        self._call_handler = self._call_handler or CallHandler(self._config)
        if not self._committer:
            self._committer = asyncio.create_task(race(self._commit_forever(), executor.run_background_tasks()))

    async def answer(self, call: Call) -> Answer:
        await self.start()
        assert self._call_handler is not None
        return await self._call_handler.answer(call)

    async def use_engines(self, engines: Mapping[str, Collection[ActorId]]) -> bool:
        return all([await client.use(engines.get(model, ())) for model, client in self._models.items()])

    async def adopt(self, epoch: int) -> dict[str, int]:
        self._epoch = max(self._epoch, epoch)
        running = {token: attempt.left for token, attempt in self._attempts.items()}
        return {commit.token: 0 for commit, _ in self._outbox} | dict.fromkeys(self._uploads, 0) | running

    async def assign(self, epoch: int, leases: Sequence[Lease]) -> None:
        assert self._starting is not None
        if epoch < self._epoch:
            return
        for lease in leases:
            models = self._models.for_lease(lease)
            try:
                attempt = Attempt(lease, self._starting.result(), models, self._config, self._on_sample_end)
            except Exception as error:
                self._outbox.append(permanent_failure(lease, error))
                self._commit_due.set()
            else:
                self._attempts[lease.token] = attempt
                self._queues[lease.pool].append(attempt)
        for pool in self._slots:
            self._fill_slots(pool)

    async def stop(self, epoch: int, tokens: Sequence[str]) -> None:
        if epoch >= self._epoch:
            for attempt in [self._attempts[token] for token in tokens if token in self._attempts]:
                attempt.stop()

    def report(self) -> dict[str, Any]:
        for task in (self._committer, *self._uploads.values()):
            if task and task.done():
                task.result()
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
        await cancel(*self._uploads.values())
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
        token = attempt.lease.token
        self.leaving |= sample.stuck
        self._served += 1
        self._unreported += 1
        if attempt.left:
            self._progressed.add(token)
        else:
            del self._attempts[token]
            self._progressed.discard(token)
            commit, payload = attempt.commit()
            if len(payload) > SCRIPT_BYTES:
                self._uploads[token] = asyncio.create_task(self._upload(commit, payload))
            else:
                self._outbox.append((commit, payload))
        # A slice waits for its slowest sample, so the scheduler must also hear of slots that come free before that.
        if not attempt.left or self._unreported * 8 >= self._config.runners.slots:
            self._commit_due.set()
        if sample.started:
            self._free_slots[attempt.lease.pool] += 1
            self._fill_slots(attempt.lease.pool)

    async def _commit_forever(self) -> None:
        """Send the outbox and any progress to Redis, in batches."""
        while True:
            await self._commit_due.wait()
            self._commit_due.clear()
            commits, size = [], 0
            for commit in self._outbox:
                if size >= SCRIPT_BYTES:
                    self._commit_due.set()
                    break
                commits.append(commit)
                size += len(commit[1])
            attempts = [self._attempts[token] for token in self._progressed]
            progress = [Change(attempt.lease.seq, attempt.lease.index, left=attempt.left) for attempt in attempts]
            self._progressed, self._unreported = set(), 0
            if commits or progress:
                await self._commit(commits, progress)
            for _ in commits:
                self._outbox.popleft()

    async def _upload(self, commit: Commit, payload: Payload) -> None:
        await self._commit([(commit, payload)])
        del self._uploads[commit.token]

    async def _commit(self, commits: Sequence[tuple[Commit, Payload]], progress: Sequence[Change] = ()) -> None:
        if any(commit.failure for commit, _ in commits):
            # The retry must not run beside what the engine still has of this attempt.
            for client in self._models.values():
                await client.flush()
        await self._store.leases.commit(commits, progress, int(self._config.pipeline.max_group_bytes))
