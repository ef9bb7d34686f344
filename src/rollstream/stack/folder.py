"""Locks a run's folder for one stack at a time.

On one machine the kernel's file lock decides who owns the folder, and is never stale. Between machines it cannot be
trusted: a network file system may keep a dead host's lock, or share no locks at all. There the owner's heartbeats,
which it writes to the file `owner`, decide.
"""

import asyncio
import fcntl
import hashlib
import itertools
import logging
import os
import secrets
import shutil
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec
import psutil

from rollstream.cluster.identity import HEARTBEAT_TIMEOUT, detach, is_copy, read_stamp, write_stamp
from rollstream.errors import FencedError, InputError, RollstreamError
from rollstream.stack.supervision.record import ProcessRecord
from rollstream.util.files import atomic

log = logging.getLogger(__name__)

HEARTBEAT_INTERVAL = 1.0
_WRITTEN_IN_PLACE = ("redis", "logs")
"""The folders whose files are appended to after a restart. Other files are only ever replaced."""


class _Owner(msgspec.Struct):
    """The content of the file `owner`."""

    host: str
    pid: int
    token: str
    beat: int = 0
    """A count of heartbeats, by which another host sees that the owner is alive."""

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"


@dataclass
class FolderLock:
    """The ownership of a run's folder, which is lost if the folder is moved, or another host takes it over."""

    on_loss: Callable[[RollstreamError], None] = lambda _: None
    """The callback for such a loss. It is called from another thread."""
    lost: bool = False


def in_use(folder: Path) -> bool:
    """Return whether a live stack, on any host, owns the folder."""
    if is_copy(folder):
        return False
    free: bool | None = True
    with suppress(OSError), _lock_file(folder).open() as file:
        if (free := _try_flock(file, fcntl.LOCK_SH)) is False:
            return True
    with suppress(OSError):
        return bool(_other_owner(folder, free)) and time.time() - (folder / "owner").stat().st_mtime < HEARTBEAT_TIMEOUT
    return False


@asynccontextmanager
async def locked(folder: Path) -> AsyncIterator[FolderLock]:
    """Lock the folder for one stack, or raise InputError if another stack owns it."""
    me = _Owner(socket.gethostname(), os.getpid(), secrets.token_hex(8))
    lock, stopping = FolderLock(), threading.Event()
    with ExitStack() as exits:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            await asyncio.to_thread(detach, folder)
            # While it is open, the folder's inode number neither changes nor passes to another folder.
            descriptor = os.open(folder, os.O_RDONLY)
            exits.callback(os.close, descriptor)
            file = exits.enter_context(_lock_file(folder).open("a+"))
            if (free := await _acquire(file)) is False:
                raise _in_use_error(folder, _read_owner(folder))
            # The lock is released explicitly, since a forked child may still have the file open.
            exits.callback(_try_flock, file, fcntl.LOCK_UN)
            previous = _read_owner(folder)
            await _claim(folder, me, _other_owner(folder, free))
            stamp = read_stamp(folder)
            write_stamp(folder, stamp.copy_id if stamp else "", torn=bool(stamp and stamp.torn))
            _end_earlier_release(folder, previous)
        except OSError as error:
            raise InputError(f"cannot use {folder} as the run's folder: {error.strerror}") from None
        heartbeats = threading.Thread(
            target=_send_heartbeats,
            args=(folder, descriptor, me, lock, stopping),
            name="rollstream-folder",
            daemon=True,
        )
        heartbeats.start()
        try:
            await asyncio.to_thread(_break_hard_links, folder)
            yield lock
        finally:
            stopping.set()
            heartbeats.join()
            if not lock.lost:
                (folder / "owner").unlink(missing_ok=True)


def _end_earlier_release(folder: Path, owner: _Owner | None) -> None:
    """Kill what a stack of release 0.1 has left, which kept the record of its processes in the run's folder.

    Such a folder has no stamp and may be a copy, so nothing is killed while the recorded owner lives.
    """
    record = ProcessRecord(folder, private=False)
    if owner and not psutil.pid_exists(owner.pid):
        record.kill_survivors()
    record.remove()


def _break_hard_links(folder: Path) -> None:
    """Give the folder its own copy of each file that it will write in place and shares with another, as by `cp -al`."""
    try:
        for name in _WRITTEN_IN_PLACE:
            for path in list((folder / name).rglob("*")):
                if path.is_file() and path.stat().st_nlink > 1:
                    with path.open("rb") as shared, atomic(path) as own:
                        shutil.copyfileobj(shared, own)
    except OSError as error:
        raise InputError(f"cannot separate {folder} from the folder that it is linked to: {error.strerror}") from None


def _lock_file(folder: Path) -> Path:
    """Return this host's lock file. Each host has its own, so that a lock left by a dead host keeps no other out."""
    return folder / f".lock-{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]}"


def _try_flock(file: IO[str], how: int) -> bool | None:
    """Try a lock operation without blocking. Return whether it succeeded, or None if the file system has no locks."""
    try:
        fcntl.flock(file, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


async def _acquire(file: IO[str]) -> bool | None:
    for _ in range(10):  # This retries because `in_use` takes the lock for an instant.
        if (free := _try_flock(file, fcntl.LOCK_EX)) is not False:
            return free
        await asyncio.sleep(0.02)
    return False


async def _claim(folder: Path, me: _Owner, other: _Owner | None) -> None:
    """Record `me` as the owner, unless `other`, the previous owner, turns out still to be sending heartbeats."""
    if other:
        log.warning(
            "%s was held by %s: waiting up to %g s to see if it is still alive", folder, other, HEARTBEAT_TIMEOUT
        )
        for _ in range(round(HEARTBEAT_TIMEOUT / HEARTBEAT_INTERVAL)):
            await asyncio.sleep(HEARTBEAT_INTERVAL)
            if not (current := _read_owner(folder)):
                break
            if current != other:
                raise _in_use_error(folder, current)
    _write_owner(folder, me)
    if other:
        await asyncio.sleep(2 * HEARTBEAT_INTERVAL)  # If two hosts take over together, the later write wins.
        if (current := _read_owner(folder)) and current.token != me.token:
            raise _in_use_error(folder, current)


def _send_heartbeats(folder: Path, descriptor: int, me: _Owner, lock: FolderLock, stopping: threading.Event) -> None:
    """Rewrite the file `owner` until `stopping` is set, or the folder is lost. `descriptor` is the open folder."""
    for me.beat in itertools.count(1):
        if stopping.wait(HEARTBEAT_INTERVAL):
            return
        with suppress(OSError):
            if loss := _loss(folder, descriptor, me):
                lock.lost = True
                return lock.on_loss(FencedError(loss))
            _write_owner(folder, me)


def _loss(folder: Path, descriptor: int, me: _Owner) -> str | None:
    """Return why the folder at this path is no longer this stack's, or None if it still is."""
    if not folder.exists() or not os.path.samestat(os.fstat(descriptor), folder.stat()):
        return f"{folder} was moved or deleted while the run was up. To resume, set `dir` to where it is now"
    current = _read_owner(folder)
    return f"{folder} was taken over by {current}" if current and current.token != me.token else None


def _read_owner(folder: Path) -> _Owner | None:
    for _ in range(3):  # The file is rewritten in place, so a read may see half of a write.
        with suppress(msgspec.DecodeError):
            try:
                return msgspec.json.decode((folder / "owner").read_bytes(), type=_Owner)
            except FileNotFoundError:
                return None
        time.sleep(0.01)
    return None


def _other_owner(folder: Path, lock_was_free: bool | None) -> _Owner | None:
    """Return the recorded owner, unless this host's lock shows that it is dead."""
    owner = _read_owner(folder)
    return None if owner and lock_was_free and owner.host == socket.gethostname() else owner


def _write_owner(folder: Path, owner: _Owner) -> None:
    # The file is written in place: NFS shows new content to the next reader, but may hide a rename for a minute.
    with open(os.open(folder / "owner", os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.write(msgspec.json.encode(owner).ljust(512))


def _in_use_error(folder: Path, owner: _Owner | None) -> InputError:
    return InputError(f"{folder} is in use by another rollstream ({owner or 'which is starting'})")
