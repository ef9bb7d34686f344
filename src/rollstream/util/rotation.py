"""Keeps log files under a size, by copying the end of each aside and truncating it.

Writers append straight to their files, from Python or from C, and so do their children. No pipe stands in between, so
none of them blocks or dies when the process that rotates is frozen or gone. The price is that a file passes its limit
by what is written between two checks, and that a line written in the instant before a truncation is lost.
"""

import fcntl
import os
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

INTERVAL = 0.5
"""Seconds between two checks of a quiet log's size."""
_BUSY_INTERVAL = 0.01
_CHUNK_BYTES = 1 << 20


def backup_of(path: Path) -> Path:
    """Return the file that has what `path` held before its last rotation."""
    return path.with_name(f"{path.name}.1")


def rotate(path: Path, max_bytes: int) -> bool:
    """If a log has more than `max_bytes`, keep that much of its end as its one backup, empty it, and return True."""
    try:
        if is_over := _is_over(path.lstat(), max_bytes):
            _copy_and_truncate(path, max_bytes)
    except OSError:
        return False
    return is_over


def _copy_and_truncate(path: Path, max_bytes: int) -> None:
    with path.open("r+b", buffering=0) as log:
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return  # Another process is rotating it.
        except OSError:
            pass  # The file system has no locks.
        if not _is_over(found := os.fstat(log.fileno()), max_bytes):
            return
        log.seek(found.st_size - max_bytes)
        try:
            backup_of(path).unlink(missing_ok=True)
            with backup_of(path).open("wb") as backup:
                # The copy reads on into what is written meanwhile, but a fast writer cannot keep it going.
                while backup.tell() < max_bytes + _CHUNK_BYTES and (chunk := log.read(_CHUNK_BYTES // 2)):
                    backup.write(chunk)
                log.truncate(0)
        except OSError:
            log.truncate(0)  # The disk may be full, and then the space matters more than the backup.


def _is_over(found: os.stat_result, max_bytes: int) -> bool:
    # A writer that does not append goes on at its old offset after a truncation, behind a hole that takes no space.
    return stat.S_ISREG(found.st_mode) and min(found.st_size, found.st_blocks * 512) > max_bytes


@contextmanager
def periodically(check: Callable[[], bool], interval: float = INTERVAL) -> Iterator[None]:
    """Call `check` from a thread, at once and then every `interval` seconds, for the length of the block.

    After a check that returns True the next ones come sooner, so that a fast writer does not get far past its limit.
    """
    stopping = threading.Event()

    def run() -> None:
        delay = interval
        while True:
            with suppress(OSError):
                delay = _BUSY_INTERVAL if check() else min(interval, delay * 1.25)
            if stopping.wait(delay):
                return

    thread = threading.Thread(target=run, name="rollstream-logs", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def rotate_own_output(max_bytes: int) -> bool:
    """Rotate the files to which this process's standard output and error go, if Linux says which they are."""
    paths = {Path(os.readlink(f"/proc/self/fd/{descriptor}")) for descriptor in (1, 2)}
    return sum(rotate(path, max_bytes) for path in paths) > 0
