"""Private folders under /tmp, for sockets, Ray's files and the record of a supervisor's processes.

A socket's path is limited to about 100 bytes, so these cannot be in the run's folder. That also keeps the record out of
any copy of the run. A folder's name says what it was made for, and its maker holds a lock on it. So a folder with the
right name and no lock was left by a killed process, and the next one removes it and ends the processes that it records.
"""

import fcntl
import hashlib
import os
import secrets
import shutil
import stat
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from rollstream.errors import InputError
from rollstream.stack.supervision.record import ProcessRecord

_ROOT = Path("/tmp")
_LOCK_TIMEOUT = 15.0


def runtime_dir(folder: Path) -> AbstractContextManager[Path]:
    """Return the private folder of the stack that has locked the run's `folder`. It is removed on exit.

    It is the same at each start, so that clients find a restarted server. Its name has the run folder's path and its
    inode, so that a killed stack's is found after the run's folder was renamed, or deleted and made again.
    """
    found = folder.stat()
    by_path, by_inode = _digest(f"stack {folder}"), _digest(f"{found.st_dev} {found.st_ino}")
    _sweep(f"rs-{by_path}-*")
    _sweep(f"rs-*-{by_inode}")
    sweep_scratch(folder)
    return _held(_ROOT / f"rs-{by_path}-{by_inode}")


def scratch_dir(purpose: Path | str) -> AbstractContextManager[Path]:
    """Return a new private folder, which is removed on exit. `purpose` is a run's folder or a cluster's address."""
    sweep_scratch(purpose)
    return _held(_ROOT / f"rs-{_digest(str(purpose))}-{secrets.token_hex(4)}")


def sweep_scratch(purpose: Path | str) -> None:
    """Clear away what killed processes have left in scratch folders for this purpose."""
    _sweep(f"rs-{_digest(str(purpose))}-*")


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(f"{os.getuid()} {text}")).hexdigest()[:8]


def _sweep(pattern: str) -> None:
    for path in _ROOT.glob(pattern):
        with suppress(OSError):
            if _is_private(path):
                with _locked(path):
                    ProcessRecord(path).kill_survivors()
                    shutil.rmtree(path, ignore_errors=True)


@contextmanager
def _held(path: Path) -> Iterator[Path]:
    """Create and lock a private folder, and remove it on exit."""
    deadline = time.monotonic() + _LOCK_TIMEOUT
    with ExitStack() as exits:
        while True:
            path.mkdir(mode=0o700, exist_ok=True)
            # Until the new folder is locked, another process's sweep may take it for a leftover.
            with suppress(BlockingIOError, FileNotFoundError):
                if not _is_private(path):
                    raise InputError(f"{path} must be a folder that only you can use; remove it and try again")
                exits.enter_context(_locked(path))
                break
            if time.monotonic() > deadline:
                raise InputError(f"{path} is in use by another rollstream")
            time.sleep(0.02)
        exits.callback(shutil.rmtree, path, ignore_errors=True)
        yield path


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Lock a folder. Raises BlockingIOError if it is locked already, and FileNotFoundError if it has been removed."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(descriptor), path.lstat()):
            raise FileNotFoundError(path)
        yield
    finally:
        os.close(descriptor)


def _is_private(path: Path) -> bool:
    found = path.lstat()
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077
