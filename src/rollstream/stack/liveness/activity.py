"""What the threads of a silent process are doing, as Linux reports it in /proc."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

PROC = Path("/proc")
# A thread that waits for a FUSE file system, such as a mounted bucket, is not in state D as with any other.
_FUSE_WAIT = "request_wait_answer"
_GONE = (OSError, IndexError)
"""The errors of reading about a thread that ends meanwhile, whose files may be empty."""


class ThreadTimes(NamedTuple):
    """A thread's state, and its seconds so far on a CPU and in the queue for one."""

    runnable: bool
    on_disk: bool
    ran: float
    queued: float


@dataclass(frozen=True)
class Activity:
    """A snapshot of some processes' threads by id, and of their resident memory in bytes."""

    time: float
    threads: dict[int, ThreadTimes]
    memory: int

    @property
    def on_disk(self) -> bool:
        return any(thread.on_disk for thread in self.threads.values())

    def shares_since(self, before: "Activity") -> tuple[float, float]:
        """Return the shares of the time since `before` that went to computing, and to waiting for a CPU.

        The wait is that of the thread which waited longest, since the others may in turn be waiting for its locks.
        """
        elapsed, ran, waited = self.time - before.time, 0.0, 0.0
        for thread_id in self.threads.keys() & before.threads.keys():
            now, then = self.threads[thread_id], before.threads[thread_id]
            ran += now.ran - then.ran
            # The kernel counts a wait only once it is over, and not at all where a quota or a hypervisor causes it.
            starved = elapsed - (now.ran - then.ran) if now.runnable and then.runnable else 0
            waited = max(waited, now.queued - then.queued, starved)
        return min(1, ran / elapsed), min(1, waited / elapsed)


def is_visible() -> bool:
    """Return whether this system shows what threads are doing."""
    return (PROC / "self" / "task").is_dir()


def observe(pids: Iterable[int]) -> Activity:
    """Take a snapshot of these processes. It has no threads where they cannot be seen."""
    threads, pages = {}, 0
    for pid in pids:
        with suppress(*_GONE):
            pages += int((PROC / str(pid) / "statm").read_bytes().split()[1])
            for task in (PROC / str(pid) / "task").iterdir():
                with suppress(*_GONE):
                    threads[int(task.name)] = _read_thread(task)
    return Activity(time.monotonic(), threads, pages * os.sysconf("SC_PAGE_SIZE"))


def _read_thread(task: Path) -> ThreadTimes:
    # The fields follow the thread's name, which may hold spaces and brackets.
    fields = (task / "stat").read_bytes().rpartition(b")")[2].split()
    ran, queued = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK"), 0.0
    on_disk = fields[0] == b"D"
    with suppress(OSError):  # A kernel may be built without either file.
        queued = int((task / "schedstat").read_bytes().split()[1]) / 1e9
    with suppress(OSError):
        on_disk = on_disk or (task / "wchan").read_text().startswith(_FUSE_WAIT)
    return ThreadTimes(fields[0] == b"R", on_disk, ran, queued)
