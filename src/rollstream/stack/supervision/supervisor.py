"""The supervisor keeps processes running. It restarts any that dies or freezes, unless a restart would not help."""

import asyncio
import logging
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import psutil

from rollstream.errors import InputError, RollstreamError, describe
from rollstream.stack.liveness.watchdog import Liveness, ProcessWatchdog
from rollstream.stack.supervision import processes
from rollstream.stack.supervision.log_files import LogFiles
from rollstream.stack.supervision.record import ProcessRecord
from rollstream.store.capacity import lack_of_disk

log = logging.getLogger(__name__)

MAX_CRASHES = 5
POLL_INTERVAL = 0.25
_HEALTHY_AFTER = 30.0
"""Seconds after its start from which a service's crash no longer counts towards `max_crashes`."""


@dataclass
class Service:
    """A process to keep running, and the supervisor's state for it."""

    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    finishes: bool = False
    """Whether exit status 0 means that the service's work is done, so that it is not restarted."""
    needs: "Service | None" = None
    """Another service on whose exit this one is restarted too."""
    before_start: Callable[[], None] | None = None
    stop_signal: int = signal.SIGTERM
    max_crashes: int = MAX_CRASHES
    """The number of crashes in a row, each soon after a start, at which the supervisor gives up."""
    has_served: Callable[[], bool] | None = None
    """Whether the process got far enough that its exit, however soon, does not count as a crash."""
    liveness: Liveness | None = None
    """How to tell that the service has frozen. Without it, the service is restarted only when it exits."""
    watchdog: ProcessWatchdog | None = field(default=None, init=False)
    froze: str | None = field(default=None, init=False)
    """Why the last process was taken for frozen, until its replacement has started."""
    judged_at: int | None = field(default=None, init=False)
    """After an exit, the count of answers from `needs` that shows that it was not the cause."""
    process: "subprocess.Popen[bytes] | None" = field(default=None, init=False)
    done: bool = field(default=False, init=False)
    started: float = field(default=0, init=False)
    restart_at: float = field(default=0, init=False)
    crashes: int = field(default=0, init=False)
    restarts: int = field(default=0, init=False)

    def trouble(self) -> str | None:
        """Return a sentence for `status` while the service is silent, or is being replaced since it froze."""
        who = {"redis": "Redis", "ray": "Ray"}.get(self.name) or f"the {self.name}"
        if (watchdog := self.watchdog) and (silence := watchdog.silence):
            why = f"has not answered for {silence.seconds:.0f} s: {silence.cause}"
            return f"{who} {why}; if that lasts, it is replaced as frozen" if silence.counts else f"{who} {why}"
        return (cause := self.froze) and f"{who} was frozen ({cause}), and its replacement is starting"


def error_file(folder: Path, name: str) -> Path:
    """Return the file in which a service reports an error that no restart would mend."""
    return folder / "logs" / f"{name}.error"


def _is_at_fault(status: int) -> bool:
    """Return whether an exit status is a crash. A process that someone killed is not at fault."""
    return status not in (0, -signal.SIGKILL, -signal.SIGTERM)


def _has_lost_its_id(process: "subprocess.Popen[bytes]") -> bool:
    """Return whether a process has exited and its id names another, whose session is then not ours."""
    return process.returncode is not None and psutil.pid_exists(process.pid)


class Supervisor:
    """Starts, polls and restarts services from a thread of its own.

    Entering it kills any processes that an earlier, killed supervisor of the folder left behind. Leaving it stops the
    services, the last added first.
    """

    def __init__(self, folder: Path, runtime: Path | None = None) -> None:
        """The services' logs go into `folder`, and the record of their processes into `runtime` if that is given."""
        self._folder, self._record, self._logs = folder, ProcessRecord(runtime or folder), LogFiles(folder)
        self.services: list[Service] = []
        self.failure: RollstreamError | None = None
        self._grace = 10.0
        self._added: queue.SimpleQueue[Service | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="rollstream-supervisor", daemon=True)

    def __enter__(self) -> "Supervisor":
        self._record.kill_survivors()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._added.put(None)
        self._thread.join()

    def add(self, service: Service) -> Service:
        self._added.put(service)
        return service

    def check(self) -> None:
        """Raise the error of a service that the supervisor has given up on, if there is one."""
        if self.failure:
            raise self.failure

    def abort(self, error: RollstreamError) -> None:
        """Kill every process at once, since their files may now belong to another stack. Any thread may call this."""
        self.failure, self._grace = error, 0
        self._added.put(None)

    def log_tail(self, name: str) -> str:
        """Return the last lines of a service's log as one line, for an error message."""
        return self._logs.tail(name)

    def _run(self) -> None:
        while True:
            with suppress(queue.Empty):
                restarting = any(not service.process and not service.done for service in self.services)
                if not (added := self._added.get(timeout=0.1 if restarting else POLL_INTERVAL)):
                    break
                self.services.append(added)
            for service in self.services:
                try:
                    self._poll(service)
                except RollstreamError as error:
                    service.done, self.failure = True, self.failure or error
                except OSError as error:
                    service.done, self.failure = True, RollstreamError(f"cannot run {service.name}: {describe(error)}")
            self._record.refresh(self._sessions())
        for service in reversed(self.services):
            self._stop(service, self._grace)
        if self._grace:
            self._record.remove()

    def _poll(self, service: Service) -> None:
        """Handle a service's exit or freeze, and start it if it is due to start."""
        if service.process and (status := self._ending(service, service.process)) is not None:
            # The dependents go first, or they would blame their own work for the loss.
            for other in self.services:
                if other.needs is service:
                    self._stop(other, grace=0)
            self._stop(service, grace=0)
            self._handle_exit(service, status)
        is_due = time.monotonic() >= service.restart_at and (not service.needs or service.needs.process)
        if not service.process and not service.done and is_due:
            error_file(self._folder, service.name).unlink(missing_ok=True)
            if service.before_start:
                service.before_start()
            service.process = processes.spawn(service.command, service.environment, self._logs.path(service.name))
            service.started, service.judged_at = time.monotonic(), None
            service.watchdog = ProcessWatchdog(service.process.pid, service.liveness) if service.liveness else None
            self._record.write(self._sessions())

    def _ending(self, service: Service, process: "subprocess.Popen[bytes]") -> int | None:
        """Return the exit status with which a service's process ends now, or None if it is left as it is."""
        if (status := process.poll()) is not None:
            return None if _is_at_fault(status) and self._may_have_lost_its_need(service) else status
        if watchdog := service.watchdog:
            watchdog.poll()
            if watchdog.frozen and watchdog.silence:
                service.froze, seconds = watchdog.silence.cause, watchdog.silence.seconds
                log.warning("%s is frozen and is replaced: silent for %.0f s, %s", service.name, seconds, service.froze)
                watchdog.ask_for_stacks()
                return -signal.SIGKILL
            if watchdog.started:
                service.froze = None
        return None

    def _may_have_lost_its_need(self, service: Service) -> bool:
        """Return whether the service that an exited one needs has yet to answer a probe sent after the exit.

        If it never does, both are restarted, and the exit is not held against the dependent.
        """
        if not service.needs or not (needed := service.needs.watchdog):
            return False
        service.judged_at = service.judged_at or needed.answers + 2
        return needed.answers < service.judged_at

    def _sessions(self) -> set[int]:
        return {s.process.pid for s in self.services if s.process and not _has_lost_its_id(s.process)}

    def _handle_exit(self, service: Service, status: int) -> None:
        """Mark a service as done or schedule its restart, or raise if it has failed for good."""
        error_path = error_file(self._folder, service.name)
        if error_path.exists():
            raise (InputError if status == InputError.exit_status else RollstreamError)(error_path.read_text("utf-8"))
        service.done = service.finishes and status == 0
        service.restarts += not service.done
        at_fault = _is_at_fault(status) and not (service.has_served and service.has_served())
        service.crashes = service.crashes + 1 if at_fault and time.monotonic() - service.started < _HEALTHY_AFTER else 0
        if service.crashes >= service.max_crashes:
            if full := lack_of_disk(self._folder):
                raise RollstreamError(f"{service.name} keeps failing, and {full}: make room, then start the run again")
            tail = self.log_tail(service.name)
            raise RollstreamError(f"{service.name} keeps failing; {self._logs.path(service.name)} ends: {tail}")
        service.restart_at = time.monotonic() + 0.1 * (2 ** min(service.crashes, 4) - 1)

    def _stop(self, service: Service, grace: float) -> None:
        """Stop a service and all its descendants. With `grace`, it first gets its stop signal and that many seconds."""
        if watchdog := service.watchdog:
            service.watchdog = None
            watchdog.close()
        if (process := service.process) and not _has_lost_its_id(process):
            family = processes.family(process.pid)
            if grace:
                process.send_signal(service.stop_signal)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(grace)
            processes.kill([*family, *processes.family(process.pid)])
            process.wait()
        service.process = None


async def until_failure(supervisor: Supervisor) -> NoReturn:
    """Wait until the supervisor gives up on a service, and raise its error."""
    while True:
        supervisor.check()
        await asyncio.sleep(POLL_INTERVAL)
