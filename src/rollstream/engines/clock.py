"""The clock of a sample's deadline, which leaves out the time that the sample spends waiting for the service."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

IdleSeconds = Callable[[], float]
"""A function that returns a running total of seconds which do not count."""

WAITING: IdleSeconds = time.monotonic
"""The idle time of a call that no engine is working on: all of it."""


def _never_idle() -> float:
    return 0.0


class Stopwatch:
    """The total time for which something has been true, such as that an engine is paused."""

    def __init__(self) -> None:
        self._total = 0.0
        self._since: float | None = None

    def seconds(self) -> float:
        return self._total if self._since is None else self._total + time.monotonic() - self._since

    def set(self, running: bool) -> None:
        self._total, self._since = self.seconds(), time.monotonic() if running else None


class SampleClock:
    """The time as one sample's deadline counts it.

    It stands still while all the sample's calls are waiting. Otherwise it leaves out the pauses of the engine that has
    its oldest running call or, between calls, of the engine that it last called. It reads the engine's total of paused
    seconds, so a pause costs nothing for each sample.
    """

    __slots__ = ("_calls", "_engine", "_offset", "_source")

    def __init__(self) -> None:
        self._calls: dict[Hashable, IdleSeconds] = {}
        self._engine: IdleSeconds = _never_idle
        self._source: IdleSeconds = _never_idle
        self._offset = 0.0

    def now(self) -> float:
        return time.monotonic() - self._source() + self._offset

    def set(self, call: Hashable, idle: IdleSeconds) -> None:
        """Record that a call is `WAITING`, or is in the engine whose paused seconds are `idle`."""
        self._calls[call] = idle
        if idle is not WAITING:
            self._engine = idle
        if idle is not self._source or len(self._calls) > 1:
            self._update()

    def clear(self, call: Hashable) -> None:
        """Record that a call has ended."""
        self._calls.pop(call, None)
        if self._calls or self._source is not self._engine:
            self._update()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Count the block as a call that is waiting."""
        self.set(call := object(), WAITING)
        try:
            yield
        finally:
            self.clear(call)

    def _update(self) -> None:
        source = WAITING if self._calls else self._engine
        for idle in self._calls.values():
            if idle is not WAITING:
                source = idle
                break
        if source is not self._source:
            self._offset += source() - self._source()
            self._source = source
