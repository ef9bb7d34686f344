"""The record of a supervisor's processes, from which the next supervisor kills them if this one is killed."""

import json
import socket
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import psutil

from rollstream.stack.supervision import processes
from rollstream.util.files import atomic

_INTERVAL = 1.0


class ProcessRecord:
    """The file `processes.json` in a supervisor's private folder."""

    def __init__(self, folder: Path, *, private: bool = True) -> None:
        """`private` is false for a run's folder, which the command lines of users' processes may name too."""
        self._file, self._private_folder = folder / "processes.json", folder if private else None
        self._recorded: list[tuple[int, float]] = []
        self._boot_time = psutil.boot_time()
        self._due = 0.0

    def kill_survivors(self) -> None:
        """Kill the processes that an earlier, killed supervisor of the folder left running."""
        with suppress(OSError, ValueError):
            recorded = json.loads(self._file.read_bytes()).get(socket.gethostname(), [])
            processes.kill_survivors(recorded, self._private_folder)

    def refresh(self, sessions: Collection[int]) -> None:
        """Write the record if it is due, since services start processes of their own."""
        if time.monotonic() >= self._due:
            self.write(sessions)

    def write(self, sessions: Collection[int]) -> None:
        """Record every process in these sessions."""
        self._due = time.monotonic() + _INTERVAL
        # Setting the system's clock shifts start times. It shifts the boot time too, which is how that is detected.
        boot_time, self._boot_time = self._boot_time, psutil.boot_time()
        running = processes.identities_in(sessions, self._recorded if boot_time == self._boot_time else ())
        if running != self._recorded:
            with suppress(OSError):
                with atomic(self._file) as file:
                    file.write(json.dumps({socket.gethostname(): running}).encode())
                self._recorded = running

    def remove(self) -> None:
        self._file.unlink(missing_ok=True)
