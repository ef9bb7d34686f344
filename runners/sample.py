"""One run of a workflow under its deadline."""

import asyncio
import math
import traceback
from collections.abc import Awaitable, Callable

from rollstream.errors import InputError, PermanentError, RollstreamError, describe
from rollstream.wire import Experience
from rollstream.wire.leases import Failure
from rollstream.workflows.context import Deadline

GRACE = 5.0
"""Seconds that a cancelled workflow has to end. After that only the end of its process will stop it."""


def failure_of(error: BaseException) -> Failure:
    text = "".join(traceback.format_exception(error))[-8000:]
    permanent = isinstance(error, PermanentError | InputError)
    return Failure(_storable(describe(error)[:2000]), _storable(text), permanent)


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class Sample(Deadline):
    """It ends once, with `experiences`, a `failure`, or neither where it was stopped."""

    def __init__(self, number: int, timeout: float, clock: Callable[[], float], ended: Callable[["Sample"], None]):
        """`clock` stands still while the engines do."""
        self.number, self._timeout, self._clock, self._ended = number, timeout, clock, ended
        self.experiences: list[Experience] = []
        self.failure: Failure | None = None
        self.started: float | None = None
        """When it took its slot."""
        self.over = self.stuck = self._stopping = False
        self._deadline = 0.0
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def time_left(self) -> float:
        return max(0, self._deadline - self._clock())

    def start(self, work: Callable[[], Awaitable[list[Experience]]]) -> None:
        self._task = asyncio.create_task(self._run(work))
        self._task.add_done_callback(lambda _: self._end())
        self.restart()

    def suspend(self) -> None:
        if self._timer and not self._stopping:
            self._deadline = math.inf
            self._timer.cancel()

    def restart(self) -> None:
        if not self._stopping:
            self.suspend()
            self._deadline = self._clock() + self._timeout
            self._timer = asyncio.get_running_loop().call_later(self._timeout, self._expire)

    def stop(self) -> None:
        if self.over or self._stopping:
            return
        self._stopping = True
        if not self._task or not self._timer:
            return self._end()
        self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(GRACE, self._abandon)
        self._task.cancel()

    async def _run(self, work: Callable[[], Awaitable[list[Experience]]]) -> None:
        try:
            experiences = await work()
        except BaseException as error:  # Even sys.exit() in a workflow is that sample's failure, not the runner's.
            if not self._stopping:
                self.failure = failure_of(error)
            elif self.failure:
                last = failure_of(error)
                self.failure.traceback = last.traceback
                if isinstance(error, RollstreamError):
                    self.failure.message += f": {last.message}"
        else:
            if not self._stopping:
                self.experiences = experiences

    def _expire(self) -> None:
        if (left := self.time_left()) > 0:
            self._timer = asyncio.get_running_loop().call_later(max(left, 0.05), self._expire)
        else:
            self.failure = Failure(f"timed out after {self._timeout:g} s")
            self.stop()

    def _abandon(self) -> None:
        self.stuck = True
        self._end()

    def _end(self) -> None:
        if not self.over:
            self.over = True
            if self._timer:
                self._timer.cancel()
            self._ended(self)
