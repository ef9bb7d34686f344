"""The log files of supervised services."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from rollstream.util.rotation import backup_of, rotate

_TAIL_BYTES = 4000


class LogFiles:
    """The folder `logs` in a supervisor's folder, which has a file for each service."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "logs"

    def path(self, name: str) -> Path:
        return self._folder / f"{name}.log"

    def tail(self, name: str) -> str:
        """Return the last lines of a service's log as one line, for an error message."""
        text = b""
        for path in (backup_of(self.path(name)), self.path(name)):
            with suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
                text += file.read(_TAIL_BYTES)
        return " | ".join(text[-_TAIL_BYTES:].decode(errors="replace").strip().splitlines()[-3:])

    def rotate(self, services: Iterable[str], max_bytes: int) -> bool:
        """Rotate the logs of these services and of the actors, but no file of the user's. Return if any was due."""
        actors = [path for role in ("runner", "engine") for path in self._folder.glob(f"{role}-*.log")]
        return sum(rotate(path, max_bytes) for path in (*map(self.path, services), *actors)) > 0
