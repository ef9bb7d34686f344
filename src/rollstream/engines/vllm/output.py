"""vLLM's processes print why they died and pass on only that they did. An actor's output is a file: read it."""

import re
from contextlib import suppress
from pathlib import Path

_LOGGED_ERROR = re.compile(r"\b[\w.]*(?:Error|Exception): .+")


class OutputSince:
    def __init__(self) -> None:
        self._path = Path("/proc/self/fd/1")
        self._start = self._path.stat().st_size if self._path.is_file() else None

    def first_error(self) -> str | None:
        if self._start is None:
            return None
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(max(self._start, self._path.stat().st_size - 200_000))
            for line in file.read().decode(errors="replace").splitlines():
                if "ERROR" in line and (found := _LOGGED_ERROR.search(line)):
                    return found[0][:1000]
        return None
