"""The log files of supervised services."""

from pathlib import Path


class LogFiles:
    """The folder `logs` in a supervisor's folder, which has a file for each service."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "logs"

    def path(self, name: str) -> Path:
        return self._folder / f"{name}.log"

    def tail(self, name: str) -> str:
        """Return the last lines of a service's log as one line, for an error message."""
        return " | ".join(self.path(name).read_bytes()[-4000:].decode(errors="replace").strip().splitlines()[-3:])
