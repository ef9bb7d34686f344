"""Which slice goes to which runner. No I/O and no clock: it is told what Redis says and what time it is.

It is a cache of Redis, rebuilt by every new term. A lease leaves it only on Redis's word that the lease has ended.
"""

import heapq
import secrets
from dataclasses import dataclass, field

from rollstream.cluster.ids import ActorId
from rollstream.config import Config
from rollstream.scheduler import retries
from rollstream.wire.failure import Failure
from rollstream.wire.leases import Change, Lease, LiveTask, Slice

Revocation = tuple[int, int, Slice]


@dataclass(slots=True, order=True)
class Job:
    """A slice with samples to do. The oldest sorts first."""

    seq: int
    index: int
    task: LiveTask = field(compare=False)
    payload: bytes = field(compare=False)
    state: Slice = field(compare=False)
    weight: int = field(compare=False)
    """Its samples that have not finished."""
    dropped: bool = field(default=False, compare=False)

    @property
    def runner(self) -> ActorId:
        """The runner that holds the slice's lease, or held the last one. The slice must have had a lease."""
        return ActorId.parse(self.state.runner)


@dataclass(slots=True)
class RunnerLoad:
    """What one runner holds, in the order that it was given."""

    jobs: dict[str, Job] = field(default_factory=dict)
    samples: int = 0
    accepting: bool = False
    quarantine: bool = False


class Assigner:
    def __init__(self, config: Config) -> None:
        self._config, self._slots = config.scheduler, config.runners.slots
        # A runner holds twice what it runs, so that no slot waits for a round trip even if all come free at once.
        self._capacity = 2 * self._slots
        self._cap = config.scheduler.max_in_flight or 1 << 62
        self.slice_size = min(config.scheduler.slice_size or self._slots, self._cap)
        self.timeout = config.scheduler.timeout
        self.loads: dict[ActorId, RunnerLoad] = {}
        self._jobs: dict[int, dict[int, Job]] = {}
        self._ready: list[Job] = []
        self._ready_samples = 0
        self._suspects: list[Job] = []
        self._delayed: list[tuple[float, Job]] = []
        self.deaths: list[tuple[int, Failure]] = []
        """Tasks to bury. Like `stops`, the caller takes and clears them."""
        self.stops: list[tuple[ActorId, str]] = []
        """(runner, token) of attempts to cut short."""

    def load_of(self, runner: ActorId) -> RunnerLoad:
        return self.loads.setdefault(runner, RunnerLoad(quarantine=runner.replica.quarantine))

    def add(self, seq: int, task: LiveTask, payload: bytes, now: float) -> None:
        """Take on an admitted task, in whatever state Redis has it."""
        jobs = [Job(seq, i, task, payload, state, len(state.todo)) for i, state in enumerate(task.slices) if state.todo]
        if jobs:
            self._jobs[seq] = {job.index: job for job in jobs}
        for job in jobs:
            self._assign(job) if job.state.token else self._queue(job, now, failed=False)
        if task.closing:
            self.apply(Change(seq, closing=True), now)

    def apply(self, change: Change, now: float) -> None:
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
            elif change.slice.attempt == job.state.attempt:
                failed = change.slice.failures > job.state.failures
                self._unassign(job)
                job.state, job.weight = change.slice, len(change.slice.todo)
                self._queue(job, now, failed) if job.weight and not job.task.closing else self._drop(job)

    def progress(self, job: Job, left: int) -> None:
        if load := self.loads.get(job.runner):
            load.samples += left - job.weight
        job.weight = left

    def refused(self, lease: Lease) -> None:
        """Redis would not record this lease: its task has ended or is closing."""
        if job := self._jobs.get(lease.seq, {}).get(lease.index):
            self._drop(job)

    def lose(self, runner: ActorId, *, crashed: bool) -> list[Revocation]:
        """The leases to take back from a runner that is gone. If it crashed, those it had started are suspects."""
        load = self.loads.pop(runner, RunnerLoad())
        jobs, started, ahead = list(load.jobs.values()), 0, 0
        while crashed and started < len(jobs) and ahead < self._slots:
            started, ahead = started + 1, ahead + jobs[started].weight
        return [
            (
                job.seq,
                job.index,
                retries.after_crash(job.state, started, load.quarantine) if i < started else job.state,
            )
            for i, job in enumerate(jobs)
        ]

    def holdings(self, leases: list[Lease]) -> list[Revocation]:
        """Those of `leases` that have not ended."""
        jobs = [(self._jobs.get(lease.seq, {}).get(lease.index), lease.token) for lease in leases]
        return [(job.seq, job.index, job.state) for job, token in jobs if job and job.state.token == token]

    @property
    def needs_quarantine(self) -> bool:
        return bool(self._suspects) or any(load.quarantine and load.jobs for load in self.loads.values())

    def demand(self) -> int:
        """How many more samples to admit."""
        while self._ready and self._ready[0].dropped:
            self._ready_samples -= heapq.heappop(self._ready).weight
        room = sum(max(0, self._capacity - b.samples) for b in self.loads.values() if b.accepting and not b.quarantine)
        return max(0, min(room, self._headroom()) - self._ready_samples)

    def next_due(self) -> float | None:
        return self._delayed[0][0] if self._delayed else None

    def assign(self, now: float) -> list[tuple[ActorId, Lease]]:
        """Lease what can run now: oldest first, to the least loaded runner that it did not just fail on."""
        while self._delayed and self._delayed[0][0] <= now:
            self._queue(heapq.heappop(self._delayed)[1], now, failed=False)
        grants = self._assign_suspects()
        runners = {runner: load for runner, load in self.loads.items() if load.accepting and not load.quarantine}
        headroom = self._headroom()
        while self._ready and any(load.samples < self._capacity for load in runners.values()):
            job = self._ready[0]
            if job.weight > headroom and headroom < self._cap and not job.dropped:
                break
            heapq.heappop(self._ready)
            self._ready_samples -= job.weight
            if not job.dropped:
                headroom -= job.weight
                last = job.runner if job.state.runner else None
                grants.append(self._lease(job, min(runners, key=lambda r: (r == last, runners[r].samples))))
        return grants

    def _assign_suspects(self) -> list[tuple[ActorId, Lease]]:
        grants = []
        self._suspects = sorted(job for job in self._suspects if not job.dropped)
        for runner, load in self.loads.items():
            while self._suspects and load.quarantine and load.accepting and load.samples < self._slots:
                together = [*load.jobs.values(), self._suspects[0]]
                if any(0 < job.state.company < len(together) for job in together):
                    break
                if together[-1].weight > self._headroom() and self._headroom() < self._cap:
                    break
                grants.append(self._lease(self._suspects.pop(0), runner))
        return grants

    def _headroom(self) -> int:
        return self._cap - sum(load.samples for load in self.loads.values())

    def _lease(self, job: Job, runner: ActorId) -> tuple[ActorId, Lease]:
        state, task = job.state, job.task
        # Random, since a counter could repeat after Redis rolls back.
        state.token, state.runner, state.attempt = secrets.token_hex(8), str(runner), state.attempt + 1
        self._assign(job)
        return runner, Lease(
            job.seq, job.index, state.token, state.attempt, state.todo, self.timeout, task.batch, task.kind, job.payload
        )

    def _queue(self, job: Job, now: float, failed: bool) -> None:
        if job.dropped:
            return
        if cause := retries.cause_of_death(self._config, job.state):
            self.deaths.append((job.seq, cause))
        elif failed:
            heapq.heappush(self._delayed, (now + retries.backoff(self._config, job.state.failures), job))
        elif retries.is_suspect(job.state):
            self._suspects.append(job)
        else:
            heapq.heappush(self._ready, job)
            self._ready_samples += job.weight

    def _assign(self, job: Job) -> None:
        load = self.load_of(job.runner)
        load.jobs[job.state.token] = job
        load.samples += job.weight

    def _unassign(self, job: Job) -> None:
        if job.state.token and (load := self.loads.get(job.runner)) and load.jobs.pop(job.state.token, None):
            load.samples -= job.weight

    def _drop(self, job: Job) -> None:
        self._unassign(job)
        job.dropped = True
        del self._jobs[job.seq][job.index]
        if not self._jobs[job.seq]:
            del self._jobs[job.seq]
