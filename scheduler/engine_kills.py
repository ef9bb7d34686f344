"""Tells engines that die of every task, which must stop the run, from several poison tasks, which must not.

Quarantine lets the innocent finish first, so poison tasks often die one after another with no sample in between. Such a
streak is the engines' fault only if an engine also dies under a task that was admitted after the streak began.
"""

from collections.abc import Callable, Iterable

from rollstream.config.scheduling import SchedulerConfig
from rollstream.errors import RollstreamError
from rollstream.scheduler import retries
from rollstream.wire.leases import LiveTask, Slice


class EngineKills:
    """The tasks that have killed engines on their own since any sample last finished."""

    def __init__(self, config: SchedulerConfig, in_flight: Callable[[], Iterable[LiveTask]]) -> None:
        self._config, self._in_flight = config, in_flight
        self._streak = 0
        self._killers: set[tuple[str, str]] = set()
        """Those of earlier streaks too, since the retry of a poison task says nothing of the engines."""
        self._earlier: set[tuple[str, str]] = set()
        """The tasks that were in flight when the streak began."""
        self._later_suspect = False

    def record(self, task: LiveTask, before: Slice, after: Slice) -> None:
        """Take note of the end of a lease. Raises RollstreamError if the fault must be the engines'."""
        name = task.batch, task.id
        if len(after.todo) < len(before.todo):
            self._streak, self._later_suspect = 0, False
        elif after.engine_loss and after.crashes > before.crashes and name not in self._killers:
            self._later_suspect |= self._streak > 0 and name not in self._earlier
            if retries.dead_letter_cause(self._config, after):
                if not self._streak:
                    self._earlier = {(each.batch, each.id) for each in self._in_flight()}
                self._streak += 1
                self._killers.add(name)
            if self._later_suspect and self._streak > self._config.max_restarts:
                raise RollstreamError(
                    f"the engines die whatever they are sent: {self._streak} tasks in a row killed one while they "
                    f"ran alone, and no sample finished (scheduler.max_restarts); the last was {after.engine_loss}"
                )
