"""Finds out why vLLM died, from the actor's standard output, which is a file.

vLLM's processes print the cause of their death, but pass on to their parent only that they died.
"""

import re
from contextlib import suppress
from pathlib import Path

_LOGGED_ERROR = re.compile(r"\b[\w.]*(?:Error|Exception): .+")


class OutputTail:
    """The standard output that this process and its children have written since the object was created."""

    def __init__(self) -> None:
        self._path = Path("/proc/self/fd/1")
        self._start = self._path.stat().st_size if self._path.is_file() else None

    def first_error(self) -> str | None:
        """Return the first exception that was logged there, or None if there is none or the output is not a file."""
        if self._start is None:
            return None
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(max(self._start, self._path.stat().st_size - 200_000))
            for line in file.read().decode(errors="replace").splitlines():
                if "ERROR" in line and (found := _LOGGED_ERROR.search(line)):
                    return found[0][:1000]
        return None
