"""Tells a run's folder from a copy of it, so that a copy never acts on what the original has started.

The file `folder.json` records the device and inode of the folder in which it was written. A rename or a symlink keeps
both, and any copy has others, even one made of hard links. Another machine or mount numbers devices differently, and
some number inodes differently too. There the heartbeats in the file `owner` decide, since they do not reach a copy.
"""

import fcntl
import hashlib
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from rollstream.errors import UnavailableError
from rollstream.util import formats
from rollstream.util.files import atomic

HEARTBEAT_TIMEOUT = 20.0
"""Seconds without a heartbeat after which the folder may be taken over from another host."""
_HEARTBEAT_WAIT = 4.0
"""Seconds for which a folder that may be a copy is watched for a heartbeat."""
_ORIGINALS_FILES = ("address.json", "secrets.json", "processes.json", "explorer_server_url.txt", ".lock-*", "owner")
"""The files that describe a running stack or give access to it, which a copy must not keep."""

_last_beats: dict[tuple[int, int, bytes], tuple[bytes, bool]] = {}
"""For each folder and stamp that was watched, the last content of `owner`, and whether that has ever changed."""


class Stamp(msgspec.Struct):
    """The content of the file `folder.json`."""

    machine: str
    device: int
    inode: int
    copy_id: str = ""
    """What distinguishes this folder from others with the same run. It is empty in the folder where the run began."""
    torn: bool = False
    """Whether the folder was copied from a live run and has not been resumed yet, so that its files may disagree."""
    format: int = formats.FOLDER_FILE.version


def read_stamp(folder: Path) -> Stamp | None:
    """Return the folder's stamp, or None if it has none that can be read, as when release 0.1 wrote the folder."""
    path = folder / "folder.json"
    try:
        stamp = msgspec.json.decode(path.read_bytes(), type=Stamp)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        return None
    except OSError as error:
        raise UnavailableError(f"cannot read {path}: {error.strerror}") from None
    formats.FOLDER_FILE.check(stamp.format, path)
    return stamp


def write_stamp(folder: Path, copy_id: str = "", *, torn: bool = False) -> None:
    """Record that the folder's files are its own, as this machine sees the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    found = folder.stat()
    if (stamp := Stamp(machine(), found.st_dev, found.st_ino, copy_id, torn)) != read_stamp(folder):
        with atomic(folder / "folder.json") as file:
            file.write(msgspec.json.encode(stamp))


def is_copy(folder: Path) -> bool:
    """Return whether the folder's files were written in another folder. That holds until it is `detach`ed."""
    if not (stamp := read_stamp(folder)):
        return False
    found, same_machine = folder.stat(), stamp.machine == machine()
    if same_machine and stamp.device == found.st_dev:
        return stamp.inode != found.st_ino
    # A snapshot keeps inode numbers, so on one machine they prove nothing about a live run on another device.
    if stamp.inode == found.st_ino and not (same_machine and (folder / "owner").exists()):
        return False
    return not _gets_heartbeats(folder / "owner", (found.st_dev, found.st_ino, msgspec.json.encode(stamp)))


def is_torn(folder: Path) -> bool:
    """Return whether the folder is a copy of a live run that has not been resumed yet."""
    stamp = read_stamp(folder)
    return bool(stamp and (stamp.torn or ((folder / "owner").exists() and is_copy(folder))))


def detach(folder: Path) -> None:
    """If the folder is a copy, make it a stopped run of its own: remove what refers to the original, and stamp it."""
    if not is_copy(folder):
        return
    _wait_out_other_machine(folder)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Without this lock, the slower of two stacks that start together could remove the other's files.
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        if is_copy(folder) and (stamp := read_stamp(folder)):
            torn = is_torn(folder)
            for pattern in _ORIGINALS_FILES:
                for path in folder.glob(pattern):
                    path.unlink(missing_ok=True)
            # The id is not random, so that services which start together on several hosts agree on it.
            place = b"%b %d %b" % (stamp.copy_id.encode(), folder.stat().st_ino, bytes(folder))
            write_stamp(folder, hashlib.sha256(place).hexdigest()[:8], torn=torn)
    finally:
        os.close(descriptor)


def machine() -> str:
    """Return a name for the running kernel, within which device numbers can be compared."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def _wait_out_other_machine(folder: Path) -> None:
    """Give a stack on another machine as long to show that the folder is its own as it gets before a takeover."""
    if (stamp := read_stamp(folder)) and stamp.machine != machine():
        deadline = time.monotonic() + HEARTBEAT_TIMEOUT
        while time.monotonic() < deadline and (folder / "owner").exists() and is_copy(folder):
            time.sleep(0.1)


def _gets_heartbeats(owner: Path, key: tuple[int, int, bytes]) -> bool:
    """Return whether a live stack rewrites this `owner` file. Only the first call for a key waits to see."""
    try:
        found, beat = owner.stat(), owner.read_bytes()
        # A copy made of hard links does get the original's heartbeats.
        if found.st_nlink > 1:
            return False
        if key not in _last_beats:
            _last_beats[key] = beat, False
            deadline = time.monotonic() + (_HEARTBEAT_WAIT if time.time() - found.st_mtime < HEARTBEAT_TIMEOUT else 0)
            while (beat := owner.read_bytes()) == _last_beats[key][0] and time.monotonic() < deadline:
                time.sleep(0.05)
    except OSError:
        return False
    last, has_changed = _last_beats[key]
    _last_beats[key] = beat, has_changed or beat != last
    return _last_beats[key][1]
