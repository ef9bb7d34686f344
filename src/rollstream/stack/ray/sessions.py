"""Bounds the files that Ray keeps in a node's private folder: a session for each start, and logs for each process."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from rollstream.stack.supervision.log_files import LogFiles
from rollstream.stack.supervision.supervisor import Supervisor
from rollstream.util.rotation import periodically, rotate

_LOGS_IN_ALL = 4
"""How many times `logs.max_bytes` a node's Ray logs may take together."""
_MAX_FILES = 500
_INTERVAL = 5.0
_PID = re.compile(r"[-_](\d+)\.(?:log|out|err)$")


def remove_old_sessions(runtime: Path) -> None:
    """Before a node starts, remove all but its last session, whose logs say why that ended."""
    sessions = sorted(path for path in (runtime / "ray").glob("session_*") if not path.is_symlink())
    for session in sessions[:-1]:
        shutil.rmtree(session, ignore_errors=True)


@contextmanager
def bounded_logs(supervisor: Supervisor, folder: Path, runtime: Path, max_bytes: int) -> Iterator[None]:
    """Keep the logs of a supervisor's services in `folder`, and its Ray node's in `runtime`, under their caps."""
    with (
        periodically(lambda: LogFiles(folder).rotate([s.name for s in supervisor.services], max_bytes)),
        periodically(lambda: trim_ray_logs(runtime, max_bytes), _INTERVAL),
    ):
        yield


def trim_ray_logs(runtime: Path, max_bytes: int) -> bool:
    """Rotate each of Ray's logs. While they are too many or too large together, drop those written longest ago.

    Returns whether it rotated any.
    """
    rotated = False
    logs: list[tuple[float, int, Path]] = []
    for session in (runtime / "ray").glob("session_[0-9]*"):
        for path in (session / "logs").rglob("*"):
            with suppress(OSError):
                if path.is_file():
                    if path.suffix != ".1":
                        rotated |= rotate(path, max_bytes)
                    found = path.lstat()
                    logs.append((found.st_mtime, found.st_blocks * 512, path))
    files, size = len(logs), sum(size for _, size, _ in logs)
    for _, taken, path in sorted(logs):
        too_large = size > _LOGS_IN_ALL * max_bytes
        if not too_large and files <= _MAX_FILES:
            break
        pid = _PID.search(path.name)
        if path.suffix == ".1" or (pid and not psutil.pid_exists(int(pid[1]))):
            path.unlink(missing_ok=True)
            files, size = files - 1, size - taken
        elif too_large and taken:
            # A file that may be open is only emptied, since a removed one would grow where nobody sees it.
            path.write_bytes(b"")
            size -= taken
    return rotated
