"""A sample is one run of a workflow, under its deadline."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextvars import copy_context

from rollstream.engines.clock import SampleClock
from rollstream.episodes.sampler import Deadline
from rollstream.errors import RollstreamError
from rollstream.wire import Experience
from rollstream.wire.failure import Failure

GRACE = 5.0
"""Seconds that a cancelled workflow has to end. After that only the end of its process will stop it."""


class DeadlineTimer:
    """The deadlines of one attempt's samples, each by that sample's own clock.

    All have the same timeout, so a new deadline is never the earliest, and one timer serves them all.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.loop, self.context = asyncio.get_running_loop(), copy_context()
        self._deadlines: dict[Sample, float] = {}
        self._timer: asyncio.TimerHandle | None = None

    def time_left(self, sample: "Sample") -> float:
        return max(0, self._deadlines.get(sample, math.inf) - sample.clock.now())

    def set(self, sample: "Sample") -> None:
        self._deadlines[sample] = sample.clock.now() + self.timeout
        self._timer = self._timer or self.loop.call_later(self.timeout, self._expire_due)

    def clear(self, sample: "Sample") -> None:
        self._deadlines.pop(sample, None)
        if self._timer and not self._deadlines:
            self._timer.cancel()
            self._timer = None

    def _expire_due(self) -> None:
        self._timer = None
        for sample in [sample for sample in self._deadlines if not self.time_left(sample)]:
            sample.expire()
        if self._deadlines:
            self._timer = self.loop.call_later(max(min(map(self.time_left, self._deadlines)), 0.05), self._expire_due)


class Sample(Deadline):
    """One run of a workflow. It ends once: with `experiences`, with a `failure`, or with neither if it was stopped."""

    def __init__(self, number: int, timer: DeadlineTimer, on_end: Callable[["Sample"], None]) -> None:
        self.number, self._timer, self._on_end = number, timer, on_end
        self.clock = SampleClock()
        self.experiences: list[Experience] = []
        self.failure: Failure | None = None
        self.started: float | None = None
        """When the sample took its slot."""
        self.done = self.stuck = self._stopping = False
        self._task: asyncio.Task[None] | None = None
        self._grace_timer: asyncio.TimerHandle | None = None
        self._final_time_left: float | None = None
        """The time left when the sample was stopped, by which a cancelled workflow tells whether it timed out."""

    @property
    def is_over(self) -> bool:
        """Whether the sample has ended or is being stopped."""
        return self.done or self._stopping

    def time_left(self) -> float:
        return self._timer.time_left(self) if self._final_time_left is None else self._final_time_left

    def start(self, work: Callable[[], Awaitable[list[Experience]]]) -> None:
        # The sample that has just ended may be what starts this one, and must not pass on its context variables.
        self._task = self._timer.loop.create_task(self._run(work), context=self._timer.context.copy())
        self._timer.set(self)

    def suspend(self) -> None:
        self._timer.clear(self)

    def restart(self) -> None:
        if not self.is_over:
            self._timer.set(self)

    def expire(self) -> None:
        self.failure = Failure(f"timed out after {self._timer.timeout:g} s")
        self.stop()

    def stop(self) -> None:
        """Cancel the workflow, and give it `GRACE` seconds to end."""
        if self.is_over:
            return
        self._stopping, self._final_time_left = True, 0 if self.failure else self.time_left()
        if not self._task:
            return self._end()
        self.suspend()
        self._grace_timer = self._timer.loop.call_later(GRACE, self._abandon)
        self._task.add_done_callback(self._end)  # A task that is cancelled before it starts runs none of its code.
        self._task.cancel()

    async def _run(self, work: Callable[[], Awaitable[list[Experience]]]) -> None:
        try:
            experiences = await work()
        except BaseException as error:  # Even sys.exit() in a workflow is that sample's failure, not the runner's.
            if not self._stopping:
                self.failure = Failure.of(error)
            elif self.failure:
                last = Failure.of(error)
                self.failure.traceback = last.traceback
                if isinstance(error, RollstreamError):
                    self.failure.message += f": {last.message}"
        else:
            if not self._stopping:
                self.experiences = experiences
        self._end()

    def _abandon(self) -> None:
        """End a sample whose workflow ignored its cancellation. `stuck` gets its runner replaced."""
        self.stuck = True
        self._end()

    def _end(self, _: object = None) -> None:
        if not self.done:
            self.done, self._final_time_left = True, 0
            self._timer.clear(self)
            if self._grace_timer:
                self._grace_timer.cancel()
            self._on_end(self)
