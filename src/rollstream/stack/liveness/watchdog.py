"""The watchdog decides whether a process has frozen. It counts only the silence that is the process's own fault.

A silent process is charged, at each poll, according to what it is doing:

- Stopped by a signal, asleep, or computing: the time counts, each against its own limit.
- Waiting for a disk or for a CPU, or filling memory as a large input does: the time does not count.
- Time in which the watchdog did not run itself, as on a suspended machine, does not count either.
- Where the system does not show what threads are doing, only a stopped process is charged.

Any answer clears the account.
"""

import signal
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from rollstream.stack.liveness import activity
from rollstream.stack.liveness.probe import STARTING, Prober

STACK_DUMP_SIGNAL = signal.SIGUSR2
"""The signal at which a service logs the stack of each of its threads."""

_STACK_DUMP_TIME = 0.2
_MAX_LATENESS = 0.5
"""The most seconds that are charged for a poll beyond its interval."""
_MEMORY_STEP = 4 << 20
"""The bytes by which memory must pass its peak to count as progress."""
_REPORT_AFTER = 5.0
_REPORT_START_AFTER = 60.0


@dataclass(frozen=True)
class Liveness:
    """How to probe a process, and the seconds of each kind of silence after which it has frozen."""

    socket: Path | None
    """Where the process answers probes. Without one, it can only be seen to be stopped."""
    stopped: float
    asleep: float
    computing: float
    starting: float
    """The limit for being asleep or computing until the process has started."""
    parts: Collection[str] = ()
    """The names of descendants without which the process is of no use."""
    password: str | None = field(default=None, repr=False)
    """The password of a Redis that has one."""


class Silence(NamedTuple):
    """Why a process does not answer, as the rest of a sentence about it, and for how many seconds it has not."""

    cause: str
    seconds: float
    counts: bool
    """Whether the process will be taken for frozen if this goes on."""


class ProcessWatchdog:
    """Watches one process, and is polled several times a second."""

    def __init__(self, pid: int, liveness: Liveness, *, started: bool = False) -> None:
        self._root, self._liveness = psutil.Process(pid), liveness
        self._prober = Prober(liveness.socket, liveness.password) if liveness.socket else None
        self._interval = min(1.0, liveness.stopped / 8)
        self._parts: list[psutil.Process] = []
        self._polled = self._parts_due = time.monotonic()
        self._before: activity.Activity | None = None
        self.silent_for = self._charged = self._peak_memory = 0.0
        self.started = started
        """Whether the process has finished starting."""
        self.answers = 0
        self.silence: Silence | None = None
        """The present silence, once it is long enough to tell a person."""

    @property
    def frozen(self) -> bool:
        return self._charged >= 1

    def poll(self) -> None:
        """Probe the process if that is due, and charge it if it is silent."""
        now = time.monotonic()
        if now - self._polled < self._interval:
            return
        elapsed, self._polled = min(now - self._polled, self._interval + _MAX_LATENESS), now
        answer = self._prober.poll() if self._prober else b"none is needed"
        if self._liveness.parts and (now >= self._parts_due or not self.started):
            self._find_parts()
        stopped = self._stopped()
        if answer and not stopped:
            self.answers += 1
            self.started = self.started or answer != STARTING
            self.silent_for = self._charged = self._peak_memory = 0
            self._before = self.silence = None
            return
        cause, rate = (stopped, 1 / self._liveness.stopped) if stopped else self._judge()
        self.silent_for += elapsed
        self._charged += elapsed * rate
        report_after = min(_REPORT_AFTER, self._liveness.stopped / 2) if self.started else _REPORT_START_AFTER
        if stopped or self.frozen or self.silent_for >= report_after:
            self.silence = Silence(cause, self.silent_for, rate > 0)

    def ask_for_stacks(self) -> None:
        """Have a service log where it is stuck. The signal may end any other process, so a kill must follow."""
        with suppress(psutil.Error):
            self._root.send_signal(STACK_DUMP_SIGNAL)
            time.sleep(_STACK_DUMP_TIME)

    def close(self) -> None:
        if self._prober:
            self._prober.close()

    def _find_parts(self) -> None:
        # This reads every process of the machine, so it is done rarely.
        self._parts, self._parts_due = [], time.monotonic() + self._liveness.stopped
        with suppress(psutil.Error):
            for child in self._root.children(recursive=True):
                with suppress(psutil.Error):
                    self._parts += [child] if child.name() in self._liveness.parts else []

    def _stopped(self) -> str | None:
        """Describe the process, or the part of it, that is stopped."""
        for process in (self._root, *self._parts):
            with suppress(psutil.Error):
                if process.status() == psutil.STATUS_STOPPED:
                    return f"{'it' if process is self._root else f'its {process.name()}'} is stopped by a signal"
        return None

    def _judge(self) -> tuple[str, float]:
        """Return what the process is doing, and the share of its limit that a second of that uses up."""
        now = activity.observe(process.pid for process in (self._root, *self._parts))
        before, self._before = self._before, now
        if grew := now.memory >= self._peak_memory + _MEMORY_STEP:
            self._peak_memory = now.memory
        if not before or not now.threads:
            return "this system does not show why", 0
        if now.on_disk:
            return "it is waiting for the disk", 0
        if grew:
            return "it is working through a large input", 0
        ran, waited = now.shares_since(before)
        if (own := 1 - waited) < 0.05:
            return "it is waiting for a CPU", 0
        if ran > own / 2:
            cause, limit = "it is computing without a pause", self._liveness.computing
        else:
            cause, limit = "it is blocked", self._liveness.asleep
        return cause, own / (limit if self.started else max(limit, self._liveness.starting))
