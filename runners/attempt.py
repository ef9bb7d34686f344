"""One lease on a runner: its samples, and the commit that they add up to."""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from rollstream.config.root import POLICY
from rollstream.engines.client import EngineClient
from rollstream.episodes.seeds import derive
from rollstream.runners.executor import Executor
from rollstream.runners.sample import DeadlineTimer, Sample
from rollstream.util.logs import about
from rollstream.wire import Group, decode_task, encode_group
from rollstream.wire.failure import Failure
from rollstream.wire.leases import Commit, Lease
from rollstream.workflows.context import Context

log = logging.getLogger(__name__)


class Attempt:
    def __init__(
        self,
        lease: Lease,
        executor: Executor,
        models: Mapping[str, EngineClient],
        seed: int,
        ended: Callable[["Attempt", Sample], None],
    ) -> None:
        """`ended` hears of each sample's end. Raises where the task cannot be run at all."""
        self.lease, self._executor, self._ended = lease, executor, ended
        self.task = decode_task(lease.task)
        self._attempt = executor.attempt_context(self.task, models, lease)
        self._seed, self._shared = seed, executor.leaves_alone(self.task)
        watch = DeadlineTimer(lease.timeout, models[POLICY].idle_seconds)
        self._samples = [Sample(number, watch, self._sample_ended) for number in lease.samples]
        self._waiting = deque(self._samples)
        self._held: deque[Sample] = deque()
        """Samples that have a slot, and wait for others of the task to end."""
        self._contexts: dict[int, Context] = {}
        self._stopped = False
        self.left = len(self._samples)
        self._about = about(lease.batch, self.task.id, lease.attempt)
        if lease.attempt > 1:
            log.info("trying again, with %d samples to do", self.left, extra=self._about)

    def start_next(self) -> bool:
        """Give a slot to one more sample, if one is waiting."""
        while self._waiting:
            sample = self._waiting.popleft()
            if not sample.over:
                sample.started = time.monotonic()
                self._held.append(sample)
                self._release()
                return True
        return False

    def _release(self) -> None:
        most = self._executor.concurrency
        while self._held and not self._stopped and (not most or len(self._contexts) < most):
            sample = self._held.popleft()
            seed = derive(self._seed, self.lease.batch, self.task.id, sample.number)
            context = self._contexts[sample.number] = Context(self._attempt, sample.number, seed, sample)
            # A copy of its own, where a user's workflow might change what its siblings see.
            task = self.task if self._shared else decode_task(self.lease.task)
            sample.start(partial(self._executor.run, task, context))

    def stop(self) -> None:
        self._stopped = True
        for sample in self._samples:
            sample.stop()

    def _sample_ended(self, sample: Sample) -> None:
        self.left -= 1
        self._contexts.pop(sample.number, None)
        self._ended(self, sample)
        if sample.failure and sample.failure.permanent:
            self.stop()
        if self._held:
            self._release()

    def commit(self) -> tuple[Commit, bytes]:
        """Build the commit: the samples that finished, and the gravest failure of the others, which is logged."""
        commit, payload = self._commit()
        if failure := commit.failure:
            log.warning("the attempt failed: %s", failure.message, extra=self._about | {"traceback": failure.traceback})
        return commit, payload

    def _commit(self) -> tuple[Commit, bytes]:
        # The samples refer back to this attempt. Letting go of them frees their arrays now, not at a collection.
        samples, self._samples = self._samples, []
        lease, done = self.lease, [sample for sample in samples if sample.experiences]
        failures = [sample.failure for sample in samples if sample.failure]
        failure = max(failures, key=lambda failure: failure.permanent, default=None)
        if not done:
            return Commit(lease.seq, lease.index, lease.token, failure=failure), b""
        experiences = [experience for sample in done for experience in sample.experiences]
        try:
            task = decode_task(lease.task)  # As submitted, whatever the workflow did to its copy.
            payload = encode_group(Group(batch_id=lease.batch, kind=lease.kind, task=task, experiences=experiences))
        except Exception as error:
            return refusal(lease, error)
        seconds = time.monotonic() - min(sample.started or 0 for sample in done)
        return Commit(lease.seq, lease.index, lease.token, [s.number for s in done], failure, seconds), payload

    def report(self) -> dict[str, Any]:
        starts = [sample.started for sample in self._samples if sample.started]
        published: dict[str, Any] = {}
        for context in self._contexts.values():
            published |= context.published  # In one step, since a workflow's thread may be adding to it.
        return {
            "batch": self.lease.batch,
            "task": self.task.id,
            "attempt": self.lease.attempt,
            "samples_left": self.left,
            "seconds": round(time.monotonic() - min(starts), 1) if starts else 0,
            "published": {str(key): _plain(value) for key, value in published.items()},
        }


def refusal(lease: Lease, error: Exception) -> tuple[Commit, bytes]:
    """The commit of a lease that no retry could mend."""
    cause = Failure.of(error)
    return Commit(lease.seq, lease.index, lease.token, failure=Failure(cause.message, cause.traceback, True)), b""


def _plain(value: object) -> object:
    """Whatever a workflow publishes, its runner's heartbeat stays small and can be encoded."""
    if value is None or type(value) in (bool, float) or (type(value) is int and abs(value) < 2**63):
        return value
    return str(value)[:200].encode(errors="replace").decode()
