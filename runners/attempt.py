"""An attempt is one lease on a runner: its samples, and the commit that they add up to."""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from rollstream.config import Config
from rollstream.config.root import POLICY
from rollstream.engines.client import EngineClient
from rollstream.episodes.seeds import derive
from rollstream.runners.executor import Executor
from rollstream.runners.sample import DeadlineTimer, Sample
from rollstream.util.logs import about
from rollstream.wire import Group, decode_task
from rollstream.wire.codec import Payload
from rollstream.wire.failure import Failure
from rollstream.wire.leases import Commit, Lease
from rollstream.wire.limits import encode_within
from rollstream.workflows.context import Context

log = logging.getLogger(__name__)


class Attempt:
    """The samples of one lease. Each waits for a slot of the runner, and then for the config's `concurrency`."""

    def __init__(
        self,
        lease: Lease,
        executor: Executor,
        models: Mapping[str, EngineClient],
        config: Config,
        on_sample_end: Callable[["Attempt", Sample], None],
    ) -> None:
        """Prepare the lease's samples, without starting any. Raises if the task cannot be run at all."""
        self.lease, self._executor, self._on_sample_end = lease, executor, on_sample_end
        self.task = decode_task(lease.task)
        self._attempt_context = executor.attempt_context(self.task, models, lease)
        self._max_group_bytes = config.pipeline.max_group_bytes
        self._seed, self._share_task = config.seed, executor.never_mutates(self.task)
        timer = DeadlineTimer(lease.timeout, models[POLICY].idle_seconds)
        self._samples = [Sample(number, timer, self._sample_ended) for number in lease.samples]
        self._waiting = deque(self._samples)
        self._slotted: deque[Sample] = deque()
        """The samples that have a slot, and wait for others of the task to end because of `concurrency`."""
        self._contexts: dict[int, Context] = {}
        self._stopped = False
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
            context = self._contexts[sample.number] = Context(self._attempt_context, sample.number, seed, sample)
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
        self._on_sample_end(self, sample)
        if sample.failure and sample.failure.permanent:
            self.stop()
        if self._slotted:
            self._start_slotted()

    def commit(self) -> tuple[Commit, Payload]:
        """Build the commit: the samples that finished, and the gravest failure of the others, which is logged."""
        commit, payload = self._build_commit()
        if failure := commit.failure:
            extra = self._log_extra | {"traceback": failure.traceback}
            log.warning("the attempt failed: %s", failure.message, extra=extra)
        return commit, payload

    def _build_commit(self) -> tuple[Commit, Payload]:
        # The samples refer back to this attempt. Dropping them frees their arrays now, not at a garbage collection.
        samples, self._samples = self._samples, []
        lease, done = self.lease, [sample for sample in samples if sample.experiences]
        failures = [sample.failure for sample in samples if sample.failure]
        failure = max(failures, key=lambda failure: failure.permanent, default=None)
        if not done:
            return Commit(lease.seq, lease.index, lease.token, failure=failure), b""
        experiences = [experience for sample in done for experience in sample.experiences]
        try:
            task = decode_task(lease.task)  # The workflow may have changed its copy.
            group = Group(batch_id=lease.batch, kind=lease.kind, task=task, experiences=experiences)
            payload = encode_within(group, self._max_group_bytes)
        except Exception as error:
            return permanent_failure(lease, error)
        seconds = time.monotonic() - min(sample.started or 0 for sample in done)
        return Commit(lease.seq, lease.index, lease.token, [s.number for s in done], failure, seconds, task.n), payload

    def report(self) -> dict[str, Any]:
        """Describe the attempt for its runner's heartbeat."""
        starts = [sample.started for sample in self._samples if sample.started]
        published: dict[str, Any] = {}
        for context in self._contexts.values():
            published |= context.published  # The merge is one step, since a workflow's thread may be adding keys.
        return {
            "batch": self.lease.batch,
            "task": self.task.id,
            "attempt": self.lease.attempt,
            "samples_left": self.left,
            "seconds": round(time.monotonic() - min(starts), 1) if starts else 0,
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
