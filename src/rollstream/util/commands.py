"""Prepares a user's command, such as an agent or a tool server, to run as a child process that cannot be orphaned."""

import asyncio
import os
import sys
from collections.abc import Sequence
from pathlib import Path

_QUOTED_CHARACTERS = 800
"""How much of the end of a command's standard error a message quotes. A failure's message is cut at 2,000."""


def guarded(command: Sequence[str]) -> list[str]:
    """Return the command line that runs `command` under process_guard.py.

    The command ends with the thread that starts it, so start it from a long-lived one, and in a session of its own.
    """
    return [sys.executable, "-I", "-S", str(Path(__file__).with_name("process_guard.py")), str(os.getpid()), *command]


def search_path() -> str:
    """Return a command's PATH: this process's, with its virtual environment as if that had been activated."""
    path, scripts = os.get_exec_path(), os.path.dirname(sys.executable)
    return os.pathsep.join([scripts, *path] if sys.prefix != sys.base_prefix and scripts not in path else path)


def quote_stderr(stderr: str) -> str:
    """Return the end of a command's standard error as the last part of a message, or nothing if it is empty."""
    return f"; its standard error ends with:\n{text[-_QUOTED_CHARACTERS:]}" if (text := stderr.strip()) else ""


class OutputPipe:
    """A pipe for a child's output, which the running event loop reads, and of which only the end is kept."""

    def __init__(self, limit: int) -> None:
        self._limit, self._data, self._loop = limit, bytearray(), asyncio.get_running_loop()
        self._reader, writer = os.pipe()
        self.writer = os.fdopen(writer, "w")
        """The file to give the child."""
        self.is_cut = False
        """Whether the beginning has been dropped."""
        os.set_blocking(self._reader, False)
        self._loop.add_reader(self._reader, self._read)

    def text(self) -> str:
        """Return the end of what has been written so far."""
        if not self.writer.closed:
            self._read()
        return self._data.decode(errors="replace")

    def close(self) -> None:
        self._read()
        self._loop.remove_reader(self._reader)
        os.close(self._reader)
        self.writer.close()

    def _read(self) -> None:
        try:
            self._data += os.read(self._reader, 1 << 20)  # No pipe holds more than this.
        except BlockingIOError:
            return
        self.is_cut |= len(self._data) > self._limit
        del self._data[: -self._limit]
