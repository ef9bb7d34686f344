"""The assigner decides which slice goes to which runner. It has no I/O and no clock: its caller passes both in.

A slice is the samples of one task that run together, and a lease is one attempt at a slice. The assigner is a cache of
Redis, which every new leader rebuilds. It forgets a lease only when Redis reports that the lease has ended.
"""

import heapq
import secrets
from bisect import bisect_left, insort
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from rollstream.cluster.ids import ActorId
from rollstream.config import Config
from rollstream.scheduler import retries
from rollstream.scheduler.engine_kills import EngineKills
from rollstream.wire.failure import Failure
from rollstream.wire.leases import Change, Lease, LiveTask, Pool, Slice, pool_slots

Revocation = tuple[int, int, Slice]
"""A lease to revoke: its task's `seq`, its slice's index, and the slice's state."""


@dataclass(slots=True, order=True)
class Job:
    """A slice that has samples left to do. The oldest sorts first."""

    seq: int
    index: int
    task: LiveTask = field(compare=False)
    payload: bytes = field(compare=False)
    state: Slice = field(compare=False)
    remaining: int = field(compare=False)
    """How many of the slice's samples have not finished."""
    dropped: bool = field(default=False, compare=False)
    """Whether the job has ended. It may still sit in a queue, which skips it."""

    @property
    def runner(self) -> ActorId:
        """The runner that holds the slice's lease, or held the last one. The slice must have had a lease."""
        return ActorId.parse(self.state.runner)


@dataclass(slots=True)
class RunnerLoad:
    """The jobs leased to one runner, by token and in the order of their leases, and their unfinished samples."""

    jobs: dict[str, Job] = field(default_factory=dict)
    samples: Counter[Pool] = field(default_factory=Counter)
    accepting: bool = False
    """Whether the runner takes leases. Only `Assigner.set_accepting` changes it."""
    quarantine: bool = False


@dataclass(slots=True)
class _PoolLoad:
    """One pool's load over all runners. It is kept up to date, so that no decision has to look at each runner."""

    capacity: int
    """The most samples that a runner should hold."""
    leased: int = 0
    free: int = 0
    """The capacity that `runners` have left."""
    runners: list[tuple[int, ActorId]] = field(default_factory=list)
    """The runners that take ordinary work, each after its number of samples, in order."""

    def add(self, runner: ActorId, samples: int, load: RunnerLoad) -> None:
        self.leased += samples
        if load.accepting and not load.quarantine:
            self.free += max(0, self.capacity - samples)
            insort(self.runners, (samples, runner))

    def remove(self, runner: ActorId, samples: int, load: RunnerLoad) -> None:
        self.leased -= samples
        if load.accepting and not load.quarantine:
            self.free -= max(0, self.capacity - samples)
            del self.runners[bisect_left(self.runners, (samples, runner))]

    def least_loaded(self, avoid: ActorId | None) -> ActorId:
        """Return the runner with the fewest samples, which is `avoid` only if there is no other."""
        first = self.runners[0][1]
        return self.runners[1][1] if first == avoid and len(self.runners) > 1 else first


@dataclass(slots=True)
class _ReadyQueue:
    """The jobs of one pool that can be leased now, as a heap, and their samples."""

    jobs: list[Job] = field(default_factory=list)
    samples: int = 0

    def push(self, job: Job) -> None:
        heapq.heappush(self.jobs, job)
        self.samples += job.remaining

    def pop(self) -> Job:
        self.samples -= self.jobs[0].remaining
        return heapq.heappop(self.jobs)

    def first(self) -> Job | None:
        while self.jobs and self.jobs[0].dropped:
            self.pop()
        return self.jobs[0] if self.jobs else None


class Assigner:
    """The queues of slices and the load of each runner.

    A slice without a lease waits in one of three queues: ready, delayed (backing off after a failure), or suspects
    (waiting for the quarantine runner). Each pool of slots has its own ready queue and its own limits.
    """

    def __init__(self, config: Config) -> None:
        self._config, self._slots = config.scheduler, pool_slots(config.runners.slots)
        # A runner holds twice what it runs, so that no slot waits for a round trip even if all come free at once.
        self._pools = {pool: _PoolLoad(2 * slots) for pool, slots in self._slots.items()}
        self._max_in_flight = config.scheduler.max_in_flight or 1 << 62
        self.slice_size = min(config.scheduler.slice_size or config.runners.slots, self._max_in_flight)
        self.timeout = config.scheduler.timeout
        self.loads: dict[ActorId, RunnerLoad] = {}
        self._quarantine_loads: dict[ActorId, RunnerLoad] = {}
        self._jobs: dict[int, dict[int, Job]] = {}
        self._ready = {pool: _ReadyQueue() for pool in self._slots}
        self._suspects: list[Job] = []
        self._delayed: list[tuple[float, Job]] = []
        self._engine_kills = EngineKills(config.scheduler, self._tasks)
        self.dead_letters: list[tuple[int, Failure]] = []
        """The (seq, cause) of tasks to dead-letter. The caller takes and clears them."""
        self.stops: list[tuple[ActorId, str]] = []
        """The (runner, token) of attempts to stop. The caller takes and clears them."""

    def load_of(self, runner: ActorId) -> RunnerLoad:
        if not (load := self.loads.get(runner)):
            load = self.loads[runner] = RunnerLoad(quarantine=runner.replica.quarantine)
            if load.quarantine:
                self._quarantine_loads[runner] = load
        return load

    def set_accepting(self, runner: ActorId, accepting: bool) -> None:
        """Record whether a runner takes new leases."""
        load = self.load_of(runner)
        for pool, total in self._pools.items():
            total.remove(runner, load.samples[pool], load)
        load.accepting = accepting
        for pool, total in self._pools.items():
            total.add(runner, load.samples[pool], load)

    def add(self, seq: int, task: LiveTask, payload: bytes, now: float) -> None:
        """Take on an admitted task, in whatever state Redis has it."""
        jobs = [Job(seq, i, task, payload, state, len(state.todo)) for i, state in enumerate(task.slices) if state.todo]
        if jobs:
            self._jobs[seq] = {job.index: job for job in jobs}
        for job in jobs:
            self._add_to_load(job) if job.state.token else self._queue(job, now, failed=False)
        if task.closing:
            self.apply(Change(seq, closing=True), now)

    def apply(self, change: Change, now: float) -> None:
        """Apply a change that Redis reports: a task has ended or is closing, or a lease has progressed or ended."""
        jobs = self._jobs.get(change.seq, {})
        if change.index is None:
            for other in list(jobs.values()):
                if other.state.token:
                    self.stops.append((other.runner, other.state.token))
                other.task.closing = True
                if not (change.closing and other.state.token):
                    self._drop(other)
        elif (job := jobs.get(change.index)) and job.state.token:
            if not change.slice:
                self.progress(job, change.left)
                if change.advanced:
                    job.state = retries.cleared(job.state)
            elif change.slice.attempt == job.state.attempt:
                failed = change.slice.failures > job.state.failures
                self._engine_kills.record(job.task, job.state, change.slice)
                self._remove_from_load(job)
                job.state, job.remaining = change.slice, len(change.slice.todo)
                self._queue(job, now, failed) if job.remaining and not job.task.closing else self._drop(job)

    def progress(self, job: Job, left: int) -> None:
        """Record that a leased job has `left` samples to go."""
        if load := self.loads.get(job.runner):
            self._count(job, load, left - job.remaining)
        job.remaining = left

    def refused(self, lease: Lease) -> None:
        """Drop the job of a lease that Redis would not record, because its task has ended or is closing."""
        if job := self._jobs.get(lease.seq, {}).get(lease.index):
            self._drop(job)

    def remove_runner(self, runner: ActorId, *, crashed: bool) -> list[Revocation]:
        """Forget a runner that is gone, and return its leases to revoke.

        If it crashed, the crash counts against the slices that it had started: each pool's first, up to its slots.
        """
        load = self.loads.pop(runner, RunnerLoad())
        self._quarantine_loads.pop(runner, None)
        for pool, total in self._pools.items():
            total.remove(runner, load.samples[pool], load)
        started, ahead = set(), Counter[Pool]()
        for token, job in load.jobs.items():
            if crashed and ahead[job.task.pool] < self._slots[job.task.pool]:
                started.add(token)
                ahead[job.task.pool] += job.remaining
        blame = partial(retries.after_crash, running=len(started), in_quarantine=load.quarantine)
        return [(job.seq, job.index, blame(job.state) if t in started else job.state) for t, job in load.jobs.items()]

    def revocations_for(self, leases: list[Lease]) -> list[Revocation]:
        """Return a revocation for each of these leases that has not ended."""
        jobs = [(self._jobs.get(lease.seq, {}).get(lease.index), lease.token) for lease in leases]
        return [(job.seq, job.index, job.state) for job, token in jobs if job and job.state.token == token]

    @property
    def needs_quarantine(self) -> bool:
        return bool(self._suspects) or any(load.jobs for load in self._quarantine_loads.values())

    def demand(self, pool: Pool = "workflows") -> int:
        """Return how many more samples to admit to a pool: its free capacity, less what waits to be assigned."""
        self._ready[pool].first()
        # Suspects count too, or a fault that every task meets would move the whole queue into quarantine.
        suspects = sum(job.remaining for job in self._suspects if not job.dropped and job.task.pool == pool)
        return max(0, min(self._pools[pool].free - suspects, self._headroom(pool)) - self._ready[pool].samples)

    def agent_demand(self) -> dict[Pool, int]:
        """Return the demand of each pool that is for outside agents."""
        return {pool: self.demand(pool) for pool in self._slots if pool != "workflows"}

    def next_due(self) -> float | None:
        """Return the time at which the next backoff ends, if any slice is backing off."""
        return self._delayed[0][0] if self._delayed else None

    def assign(self, now: float) -> list[tuple[ActorId, Lease]]:
        """Lease what can run now: oldest first, to the least loaded runner other than the one that last had it."""
        while self._delayed and self._delayed[0][0] <= now:
            self._queue(heapq.heappop(self._delayed)[1], now, failed=False)
        return self._assign_suspects() + [grant for pool in self._ready for grant in self._assign_ready(pool)]

    def _assign_ready(self, pool: Pool) -> list[tuple[ActorId, Lease]]:
        grants, ready, headroom = [], self._ready[pool], self._headroom(pool)
        while (job := ready.first()) and self._pools[pool].free:
            if job.remaining > headroom and headroom < self._max_in_flight:
                break
            headroom -= ready.pop().remaining
            last = job.runner if job.state.runner else None
            grants.append(self._lease(job, self._pools[pool].least_loaded(avoid=last)))
        return grants

    def _assign_suspects(self) -> list[tuple[ActorId, Lease]]:
        """Lease suspects to the quarantine runner, no more at once than any of them allows (`Slice.company`)."""
        grants = []
        self._suspects = sorted(job for job in self._suspects if not job.dropped)
        for runner, load in self._quarantine_loads.items():
            while self._suspects and load.accepting:
                if load.samples[pool := self._suspects[0].task.pool] >= self._slots[pool]:
                    break
                together = [*load.jobs.values(), self._suspects[0]]
                if any(0 < job.state.company < len(together) for job in together):
                    break
                if together[-1].remaining > (headroom := self._headroom(pool)) and headroom < self._max_in_flight:
                    break
                grants.append(self._lease(self._suspects.pop(0), runner))
        return grants

    def _headroom(self, pool: Pool) -> int:
        """Return how many more samples of a pool `scheduler.max_in_flight` allows to be leased."""
        return self._max_in_flight - self._pools[pool].leased

    def _lease(self, job: Job, runner: ActorId) -> tuple[ActorId, Lease]:
        state, task = job.state, job.task
        # The token is random, since a counter could repeat after Redis rolls back.
        state.token, state.runner, state.attempt = secrets.token_hex(8), str(runner), state.attempt + 1
        self._add_to_load(job)
        lease = Lease(
            job.seq, job.index, state.token, state.attempt, state.todo, self.timeout, task.batch, task.kind, job.payload
        )
        lease.isolated, lease.pool = bool(state.engine_loss), task.pool
        lease.last = state.failures >= self._config.retries
        return runner, lease

    def _queue(self, job: Job, now: float, failed: bool) -> None:
        """Put a job that has no lease in the right queue, or mark its task to be dead-lettered."""
        if job.dropped:
            return
        if cause := retries.dead_letter_cause(self._config, job.state):
            self.dead_letters.append((job.seq, cause))
        elif failed:
            heapq.heappush(self._delayed, (now + retries.backoff(self._config, job.state.failures), job))
        elif retries.is_suspect(job.state):
            self._suspects.append(job)
        else:
            self._ready[job.task.pool].push(job)

    def _add_to_load(self, job: Job) -> None:
        load = self.load_of(job.runner)
        load.jobs[job.state.token] = job
        self._count(job, load, job.remaining)

    def _remove_from_load(self, job: Job) -> None:
        if job.state.token and (load := self.loads.get(job.runner)) and load.jobs.pop(job.state.token, None):
            self._count(job, load, -job.remaining)

    def _count(self, job: Job, load: RunnerLoad, change: int) -> None:
        """Change the number of samples that a job's runner holds."""
        runner, pool = job.runner, job.task.pool
        self._pools[pool].remove(runner, load.samples[pool], load)
        load.samples[pool] += change
        self._pools[pool].add(runner, load.samples[pool], load)

    def _tasks(self) -> list[LiveTask]:
        return [job.task for jobs in self._jobs.values() for job in jobs.values()]

    def _drop(self, job: Job) -> None:
        self._remove_from_load(job)
        job.dropped = True
        del self._jobs[job.seq][job.index]
        if not self._jobs[job.seq]:
            del self._jobs[job.seq]
