"""The run's folder: who may use it, and the short private path beside it that sockets need."""

import fcntl
import hashlib
import os
import socket
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from rollstream.errors import InputError


def in_use(folder: Path) -> bool:
    try:
        with (folder / "lock").open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


def _take(file: IO[str]) -> bool:
    for _ in range(10):  # `in_use` holds it for an instant.
        with suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.02)
    return False


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder for one stack. The kernel drops the lock with its process, so none is ever stale."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / "lock").open("a+")
    except OSError as error:
        raise InputError(f"cannot use {folder} as the run's folder: {error.strerror}") from None
    with file:
        if not _take(file):
            file.seek(0)
            raise InputError(f"{folder} is in use by another rollstream ({file.read().strip()})")
        file.truncate(0)
        file.write(f"process {os.getpid()} on {socket.gethostname()}\n")
        file.flush()
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # A forked child may have the file open still.


def runtime_dir(folder: Path) -> Path:
    """A socket's path may have only about 100 bytes. The same each time, so that clients find a restarted server."""
    digest = hashlib.sha256(bytes(folder) + b"%d" % os.getuid()).hexdigest()[:12]
    path = Path("/tmp", f"rs-{digest}")
    path.mkdir(mode=0o700, exist_ok=True)
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise InputError(f"{path} must be a folder that only you can use; remove it and try again")
    return path
