"""Keeps processes running. It restarts any that dies, unless that one has said that no restart would help."""

import json
import queue
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from rollstream.errors import InputError, RollstreamError, describe
from rollstream.stack import processes
from rollstream.store.capacity import lack_of_disk
from rollstream.util.files import atomic

MOST_CRASHES = 5
LOOK_EVERY = 0.25
_HEALTHY_AFTER = 30.0
_RECORD_EVERY = 1.0


@dataclass
class Service:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    finishes: bool = False
    """Exit status 0 means that its work is done."""
    needs: "Service | None" = None
    """It is restarted when that one is."""
    before_start: Callable[[], None] | None = None
    stop_signal: int = signal.SIGTERM
    most_crashes: int = MOST_CRASHES
    """In a row, each soon after its start, before it is given up on."""
    process: "subprocess.Popen[bytes] | None" = field(default=None, init=False)
    done: bool = field(default=False, init=False)
    started: float = field(default=0, init=False)
    due: float = field(default=0, init=False)
    crashes: int = field(default=0, init=False)
    restarts: int = field(default=0, init=False)


def error_file(folder: Path, name: str) -> Path:
    """Where a service leaves the message that it gave up with."""
    return folder / "logs" / f"{name}.error"


class Supervisor:
    def __init__(self, folder: Path) -> None:
        self._folder, self._record = folder, folder / "processes.json"
        self.services: list[Service] = []
        self.failure: RollstreamError | None = None
        self._grace = 10.0
        self._recorded: list[tuple[int, float]] = []
        self._booted = psutil.boot_time()
        self._record_due = 0.0
        self._added: queue.SimpleQueue[Service | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="rollstream-supervisor", daemon=True)

    def __enter__(self) -> "Supervisor":
        with suppress(OSError, ValueError):
            processes.kill_survivors(json.loads(self._record.read_bytes()).get(socket.gethostname(), []))
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._added.put(None)
        self._thread.join()

    def add(self, service: Service) -> Service:
        self._added.put(service)
        return service

    def check(self) -> None:
        if self.failure:
            raise self.failure

    def abort(self, error: RollstreamError) -> None:
        """Kill every process at once, from any thread: what they write may now be someone else's."""
        self.failure, self._grace = error, 0
        self._added.put(None)

    def last_words(self, name: str) -> str:
        return " | ".join(self._log(name).read_bytes()[-4000:].decode(errors="replace").strip().splitlines()[-3:])

    def _run(self) -> None:
        while True:
            with suppress(queue.Empty):
                restarting = any(not service.process and not service.done for service in self.services)
                if not (added := self._added.get(timeout=0.1 if restarting else LOOK_EVERY)):
                    break
                self.services.append(added)
            for service in self.services:
                try:
                    self._tend(service)
                except RollstreamError as error:
                    service.done, self.failure = True, self.failure or error
                except OSError as error:
                    service.done, self.failure = True, RollstreamError(f"cannot run {service.name}: {describe(error)}")
            if time.monotonic() >= self._record_due:
                self._write_record()
        for service in reversed(self.services):
            self._stop(service, self._grace)
        if self._grace:
            self._record.unlink(missing_ok=True)

    def _tend(self, service: Service) -> None:
        if service.process and (status := service.process.poll()) is not None:
            self._stop(service, grace=0)
            self._judge(service, status)
            for other in self.services:
                if other.needs is service:
                    self._stop(other, grace=0)
        if not service.process and not service.done and time.monotonic() >= service.due:
            error_file(self._folder, service.name).unlink(missing_ok=True)
            if service.before_start:
                service.before_start()
            service.process = processes.spawn(service.command, service.environment, self._log(service.name))
            service.started = time.monotonic()
            self._write_record()

    def _write_record(self) -> None:
        """For the next supervisor, should this one be killed."""
        self._record_due = time.monotonic() + _RECORD_EVERY
        sessions = {service.process.pid for service in self.services if service.process}
        # Start times move when the system's clock is set, as the time of boot does.
        booted, self._booted = self._booted, psutil.boot_time()
        running = processes.identities_in(sessions, self._recorded if booted == self._booted else ())
        if running != self._recorded:
            with suppress(OSError):
                with atomic(self._record) as file:
                    file.write(json.dumps({socket.gethostname(): running}).encode())
                self._recorded = running

    def _judge(self, service: Service, status: int) -> None:
        said = error_file(self._folder, service.name)
        if said.exists():
            raise (InputError if status == InputError.exit_status else RollstreamError)(said.read_text("utf-8"))
        service.done = service.finishes and status == 0
        service.restarts += not service.done
        # A process that someone killed is not at fault.
        at_fault = status not in (0, -signal.SIGKILL, -signal.SIGTERM)
        service.crashes = service.crashes + 1 if at_fault and time.monotonic() - service.started < _HEALTHY_AFTER else 0
        if service.crashes >= service.most_crashes:
            if full := lack_of_disk(self._folder):
                raise RollstreamError(f"{service.name} keeps failing, and {full}: make room, then start the run again")
            last = self.last_words(service.name)
            raise RollstreamError(f"{service.name} keeps failing; {self._log(service.name)} ends: {last}")
        service.due = time.monotonic() + 0.1 * (2 ** min(service.crashes, 4) - 1)

    def _stop(self, service: Service, grace: float) -> None:
        if process := service.process:
            family = processes.family(process.pid)
            if grace:
                process.send_signal(service.stop_signal)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(grace)
            processes.kill([*family, *processes.family(process.pid)])
            process.wait()
            service.process = None

    def _log(self, name: str) -> Path:
        return self._folder / "logs" / f"{name}.log"
