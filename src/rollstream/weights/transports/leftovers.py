"""Finds and removes the files of a publication whose writer was killed.

The name of each such folder ends in a tag that says which process made it. The process can be looked up only on its own
machine, so what a writer on another machine has left is removed by its age instead.
"""

import hashlib
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from rollstream.cluster.identity import machine

_TAG = re.compile(r"-[0-9a-f]{8}(?P<pid_space>[0-9a-f]{8})(?P<pid>[0-9a-f]{6})$")


def new_tag() -> str:
    """Return a unique end for a folder's name, which says that this process made the folder."""
    return f"{secrets.token_hex(4)}{_pid_space()}{os.getpid():06x}"


def abandoned(paths: Iterable[Path]) -> list[Path]:
    """Return those of `paths` whose tag names a process of this machine that has ended."""
    tags = {path: _TAG.search(path.name) for path in paths}
    return [
        p for p, tag in tags.items() if tag and tag["pid_space"] == _pid_space() and _has_ended(int(tag["pid"], 16))
    ]


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def temporary_folder(run_id: str, parent: Path | None = None) -> Iterator[Path]:
    """Yield a folder for one of the run's publications, and remove it afterwards. Without `parent` it is private."""
    sweep_temporary(parent)
    folder = Path(parent or tempfile.gettempdir(), f"rollstream-{run_id}-{new_tag()}")
    folder.mkdir(mode=0o777 if parent else 0o700)
    try:
        yield folder
    finally:
        remove([folder])


def sweep_temporary(parent: Path | None = None) -> None:
    """Remove the temporary folders that killed processes have left on this machine, whichever run they were of."""
    remove(abandoned(Path(parent or tempfile.gettempdir()).glob("rollstream-*")))


@contextmanager
def sweeping_afterwards() -> Iterator[None]:
    """Sweep after a block that stops engines. They are killed, and each may have had a copy of the model."""
    try:
        yield
    finally:
        sweep_temporary()


def _pid_space() -> str:
    """Return a name for the processes among which this one's id is unique: a container has ids of its own."""
    namespace = ""
    with suppress(OSError):
        namespace = os.readlink("/proc/self/ns/pid")
    return hashlib.sha256(f"{machine()} {namespace}".encode()).hexdigest()[:8]


def _has_ended(pid: int) -> bool:
    try:
        os.kill(pid, 0)
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except (PermissionError, psutil.Error):
        return False
    except ProcessLookupError:
        return True
