"""An attempt is one lease on a runner: its samples, and the commits that they add up to."""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from operator import attrgetter
from typing import Any

from rollstream.config import Config
from rollstream.engines.client import EngineClient
from rollstream.runners.executor import Executor
from rollstream.runners.journal_writer import DurableJournal, JournalWriter
from rollstream.runners.sample import DeadlineTimer, Sample
from rollstream.util.logs import about
from rollstream.util.seeds import derive
from rollstream.wire import Group, Task, decode_task
from rollstream.wire.codec import Payload
from rollstream.wire.failure import Failure
from rollstream.wire.leases import Commit, Lease
from rollstream.wire.limits import encode_within
from rollstream.workflows.context import Context

log = logging.getLogger(__name__)

_MOST_ATTEMPTS_TO_ADVANCE = 32
"""After this many attempts a slice's crashes count however far it gets, or one that never ends would never be found."""


class Attempt:
    """The samples of one lease. Each waits for a slot of the runner, and then for the config's `concurrency`."""

    def __init__(
        self,
        lease: Lease,
        executor: Executor,
        models: Mapping[str, EngineClient],
        config: Config,
        writer: JournalWriter,
        on_sample_end: Callable[["Attempt", Sample], None],
    ) -> None:
        """Prepare the lease's samples, without starting any. Raises if the task cannot be run at all."""
        self.lease, self._executor, self._on_sample_end = lease, executor, on_sample_end
        self._writer = writer
        self.task = decode_task(lease.task)
        self._n = self.task.n
        self._attempt_context = executor.attempt_context(self.task, models, lease)
        self._max_group_bytes = config.pipeline.max_group_bytes
        self._seed, self._share_task = config.seed, executor.never_mutates(self.task)
        timer = DeadlineTimer(lease.timeout)
        self._samples = [Sample(number, timer, self._sample_ended) for number in lease.samples]
        self._waiting = deque(self._samples)
        self._slotted: deque[Sample] = deque()
        """The samples that have a slot, and wait for others of the task to end because of `concurrency`."""
        self._contexts: dict[int, Context] = {}
        self._journals: dict[int, DurableJournal] = {}
        """The journals of the running samples, as `_contexts` has their contexts."""
        self._finished: list[Sample] = []
        """The samples that have their experiences, and are in no commit yet."""
        self._stopped = self._committed = self._resumed = False
        self._started = 0.0
        self.advanced = False
        """Whether, after earlier attempts, every running sample has been further than in any of those."""
        self.left = len(self._samples)
        """How many samples have not ended."""
        self._log_extra = about(lease.batch, self.task.id, lease.attempt)
        if lease.attempt > 1:
            log.info("trying again, with %d samples to do", self.left, extra=self._log_extra)

    @property
    def unopened(self) -> bool:
        """Whether every running sample only waits for an outside agent to open it."""
        return 0 < len(self._contexts) == len(self._attempt_context.unopened)

    def start_next(self) -> bool:
        """Give a slot to one more sample, and return whether one was waiting."""
        while self._waiting:
            sample = self._waiting.popleft()
            if not sample.done:
                sample.started = time.monotonic()
                self._started = self._started or sample.started
                self._slotted.append(sample)
                self._start_slotted()
                return True
        return False

    def _start_slotted(self) -> None:
        """Start as many of the samples that have a slot as `concurrency` allows."""
        limit = self._executor.concurrency
        while self._slotted and not self._stopped and (not limit or len(self._contexts) < limit):
            sample = self._slotted.popleft()
            seed = derive(self._seed, self.lease.batch, self.task.id, sample.number)
            journal = self._journals[sample.number] = DurableJournal(self.lease, sample, self._writer, self.stop)
            context = Context(self._attempt_context, sample.number, seed, sample, journal)
            self._contexts[sample.number] = context
            # Each sample gets its own copy of the task, since a user's workflow might change what its siblings see.
            task = self.task if self._share_task else decode_task(self.lease.task)
            sample.start(partial(self._executor.run, task, context))

    def stop(self) -> None:
        self._stopped = True
        for sample in self._samples:
            sample.stop()

    def _sample_ended(self, sample: Sample) -> None:
        self.left -= 1
        self._contexts.pop(sample.number, None)
        if journal := self._journals.pop(sample.number, None):
            self._resumed |= journal.loaded
            if sample.failure:
                journal.discard()
        if sample.experiences:
            self._finished.append(sample)
        self._on_sample_end(self, sample)
        if sample.failure and (sample.failure.permanent or self.lease.last):
            self.stop()
        if self._slotted:
            self._start_slotted()

    def write_journals(self, started_before: float) -> None:
        """Queue the new entries of the running samples, but for those that started too recently."""
        for journal in self._journals.values():
            if journal.is_due(started_before):
                self._writer.write(journal)

    def check_advanced(self) -> bool:
        """Return whether the attempt has just become `advanced`, which clears it of its slice's earlier crashes."""
        if self.advanced or self.lease.isolated or not 1 < self.lease.attempt <= _MOST_ATTEMPTS_TO_ADVANCE:
            return False
        self.advanced = bool(self._journals) and all(journal.advanced for journal in self._journals.values())
        return self.advanced

    def commit_early(self, started_before: float) -> tuple[Commit, Payload] | None:
        """Build a commit of the samples that have finished, unless there are none or the attempt is too young."""
        if not self._finished or self._started > started_before:
            return None
        commit = Commit(self.lease.seq, self.lease.index, self.lease.token, early=True, without_task=self._committed)
        self._committed = True
        return self._with_finished(commit)

    def commit(self) -> tuple[Commit, Payload]:
        """Build the last commit: the samples that finished, and the gravest failure of the others, which is logged."""
        # The samples refer back to this attempt. Dropping them frees their arrays now, not at a garbage collection.
        samples, self._samples = self._samples, []
        failures = [sample.failure for sample in samples if sample.failure]
        commit = Commit(self.lease.seq, self.lease.index, self.lease.token, resumed=self._resumed)
        commit.failure = max(failures, key=lambda failure: failure.permanent, default=None)
        commit, payload = self._with_finished(commit) if self._finished else (commit, b"")
        if failure := commit.failure:
            extra = self._log_extra | {"traceback": failure.traceback}
            log.warning("the attempt failed: %s", failure.message, extra=extra)
        return commit, payload

    def _with_finished(self, commit: Commit) -> tuple[Commit, Payload]:
        """Move the finished samples into a commit, and return it with its payload."""
        lease, done, self._finished = self.lease, self._finished, []
        done.sort(key=attrgetter("number"))
        experiences = [experience for sample in done for experience in sample.experiences]
        for sample in done:
            sample.experiences = []
        try:
            # The task is decoded anew, since the workflow may have changed its copy.
            task = Task(id=self.task.id, prompt="") if commit.without_task else decode_task(lease.task)
            group = Group(batch_id=lease.batch, kind=lease.kind, task=task, experiences=experiences)
            payload = encode_within(group, self._max_group_bytes)
        except Exception as error:
            return permanent_failure(lease, error)
        commit.done, commit.n = [sample.number for sample in done], self._n
        commit.seconds = time.monotonic() - self._started
        return commit, payload

    def report(self) -> dict[str, Any]:
        """Describe the attempt for its runner's heartbeat."""
        published: dict[str, Any] = {}
        for context in self._contexts.values():
            published |= context.published  # The merge is one step, since a workflow's thread may be adding keys.
        return {
            "batch": self.lease.batch,
            "task": self.task.id,
            "attempt": self.lease.attempt,
            "samples_left": self.left,
            "seconds": round(time.monotonic() - self._started, 1) if self._started else 0,
            "published": {str(key): _reportable(value) for key, value in published.items()},
        }


def permanent_failure(lease: Lease, error: Exception) -> tuple[Commit, bytes]:
    """Return the commit, with an empty payload, of a lease whose error no retry could fix."""
    cause = Failure.of(error)
    return Commit(lease.seq, lease.index, lease.token, failure=Failure(cause.message, cause.traceback, True)), b""


def _reportable(value: object) -> object:
    """Return a value that a workflow has published in a form that is small and can be encoded in a heartbeat."""
    if value is None or type(value) in (bool, float) or (type(value) is int and abs(value) < 2**63):
        return value
    return str(value)[:200].encode(errors="replace").decode()
