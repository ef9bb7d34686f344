"""The run's folder: who may use it, and the short private path beside it that sockets need.

On one machine the kernel's lock decides, and is never stale. Between machines it cannot be trusted: a network file
system may keep a dead host's lock, or share no locks at all. There the holder's heartbeat in a file decides.
"""

import asyncio
import fcntl
import hashlib
import itertools
import logging
import os
import secrets
import socket
import stat
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec

from rollstream.errors import FencedError, InputError, RollstreamError

log = logging.getLogger(__name__)

HEARTBEAT_INTERVAL = 1.0
HEARTBEAT_TIMEOUT = 20.0
"""Seconds without a heartbeat after which another host's hold is taken over."""


class _Owner(msgspec.Struct):
    host: str
    pid: int
    token: str
    beat: int = 0

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"


@dataclass
class FolderLock:
    on_loss: Callable[[RollstreamError], None] = lambda _: None
    """Called from another thread if another host takes the folder."""
    lost: bool = False


def in_use(folder: Path) -> bool:
    free: bool | None = True
    with suppress(OSError), _lock_file(folder).open() as file:
        if (free := _lock(file, fcntl.LOCK_SH)) is False:
            return True
    with suppress(OSError):
        return bool(_rival(folder, free)) and time.time() - (folder / "owner").stat().st_mtime < HEARTBEAT_TIMEOUT
    return False


@asynccontextmanager
async def locked(folder: Path) -> AsyncIterator[FolderLock]:
    """Hold the folder for one stack."""
    me, hold, leaving = _Owner(socket.gethostname(), os.getpid(), secrets.token_hex(8)), FolderLock(), threading.Event()
    with ExitStack() as exits:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = exits.enter_context(_lock_file(folder).open("a+"))
            if (free := await _take(file)) is False:
                raise _taken(folder, _owner(folder))
            # A forked child may have the file open still.
            exits.callback(_lock, file, fcntl.LOCK_UN)
            await _claim(folder, me, _rival(folder, free))
        except OSError as error:
            raise InputError(f"cannot use {folder} as the run's folder: {error.strerror}") from None
        heart = threading.Thread(target=_keep, args=(folder, me, hold, leaving), name="rollstream-folder", daemon=True)
        heart.start()
        try:
            yield hold
        finally:
            leaving.set()
            heart.join()
            if not hold.lost:
                (folder / "owner").unlink(missing_ok=True)


def _lock_file(folder: Path) -> Path:
    """One for each host, so that no host is kept out by a lock that a dead one left."""
    return folder / f".lock-{hashlib.sha256(socket.gethostname().encode()).hexdigest()[:8]}"


def _lock(file: IO[str], how: int) -> bool | None:
    """None where the file system has no locks."""
    try:
        fcntl.flock(file, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


async def _take(file: IO[str]) -> bool | None:
    for _ in range(10):  # `in_use` holds it for an instant.
        if (free := _lock(file, fcntl.LOCK_EX)) is not False:
            return free
        await asyncio.sleep(0.02)
    return False


async def _claim(folder: Path, me: _Owner, other: _Owner | None) -> None:
    if other:
        log.warning(
            "%s was held by %s: watching for up to %g s whether that is still alive", folder, other, HEARTBEAT_TIMEOUT
        )
        for _ in range(round(HEARTBEAT_TIMEOUT / HEARTBEAT_INTERVAL)):
            await asyncio.sleep(HEARTBEAT_INTERVAL)
            if not (now := _owner(folder)):
                break
            if now != other:
                raise _taken(folder, now)
    _write(folder, me)
    if other:
        await asyncio.sleep(2 * HEARTBEAT_INTERVAL)  # Of two hosts that took over together, the later write wins.
        if (now := _owner(folder)) and now.token != me.token:
            raise _taken(folder, now)


def _keep(folder: Path, me: _Owner, hold: FolderLock, leaving: threading.Event) -> None:
    for me.beat in itertools.count(1):
        if leaving.wait(HEARTBEAT_INTERVAL):
            return
        with suppress(OSError):
            if (now := _owner(folder)) and now.token != me.token:
                hold.lost = True
                return hold.on_loss(FencedError(f"{folder} was taken over by {now}"))
            _write(folder, me)


def _owner(folder: Path) -> _Owner | None:
    for _ in range(3):  # It is rewritten in place.
        with suppress(msgspec.DecodeError):
            try:
                return msgspec.json.decode((folder / "owner").read_bytes(), type=_Owner)
            except FileNotFoundError:
                return None
        time.sleep(0.01)
    return None


def _rival(folder: Path, lock_was_free: bool | None) -> _Owner | None:
    """The last owner, unless this host's lock shows it to be dead."""
    owner = _owner(folder)
    return None if owner and lock_was_free and owner.host == socket.gethostname() else owner


def _write(folder: Path, owner: _Owner) -> None:
    # In place: NFS shows a file's new content to whoever opens it next, but may hide a rename for a minute.
    with open(os.open(folder / "owner", os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.write(msgspec.json.encode(owner).ljust(512))


def _taken(folder: Path, owner: _Owner | None) -> InputError:
    return InputError(f"{folder} is in use by another rollstream ({owner or 'which is starting'})")


def runtime_dir(folder: Path) -> Path:
    """A socket's path may have only about 100 bytes. The same each time, so that clients find a restarted server."""
    digest = hashlib.sha256(bytes(folder) + b"%d" % os.getuid()).hexdigest()[:12]
    path = Path("/tmp", f"rs-{digest}")
    path.mkdir(mode=0o700, exist_ok=True)
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise InputError(f"{path} must be a folder that only you can use; remove it and try again")
    return path
