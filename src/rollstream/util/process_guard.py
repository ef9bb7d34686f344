"""`python process_guard.py PARENT_PID COMMAND...` runs COMMAND, and ends it together with all that it has started.

That happens when COMMAND exits, when the guard gets SIGTERM, and when the guard's parent dies. A parent-death signal on
COMMAND alone would leave its children, such as the server behind `npx`. The guard exits as COMMAND did, with 128 + N
for signal N. Outside Linux it ends only COMMAND's process group, and does not see its parent's death.

The stack's own services use parent_death_signal.py instead, which leaves no process between them and their supervisor.

This file is run by path, with no site packages, and so imports nothing from rollstream.
"""

import ctypes
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_SIGNALS = {signal.SIGCHLD, signal.SIGALRM, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_GRACE = 1.0
"""Seconds between SIGTERM and SIGKILL."""


def _guard(parent: int, run_child: Callable[[int], int], grace: float) -> int:
    """Fork a child that calls `run_child` with this process's id. Returns its status once no descendant is left."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != parent:
        return 1
    own = os.getpid()
    if not (child := os.fork()):
        os.setpgid(0, 0)
        os._exit(run_child(own))
    with suppress(OSError):  # Both set the group, since either may run first.
        os.setpgid(child, child)
    status, stopping = None, False
    while status is None:
        received = signal.sigwait(_SIGNALS)
        if received == signal.SIGCHLD:
            status = _reap().get(child)
            continue
        with suppress(OSError):
            if received == signal.SIGALRM:
                os.kill(child, signal.SIGKILL)
            elif not stopping:
                stopping = True
                signal.setitimer(signal.ITIMER_REAL, grace)
                os.killpg(child, signal.SIGTERM)
    with suppress(OSError):
        os.killpg(child, signal.SIGKILL)
    # A killed process's children become this one's, so each round reaches a further generation.
    while orphans := [pid for pid in _children() if _kill(pid)]:
        for pid in orphans:
            os.waitpid(pid, 0)
    return status if status >= 0 else 128 - status


def _reap() -> dict[int, int]:
    """Return the exit status of each child that has ended."""
    ended = {}
    with suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = os.waitstatus_to_exitcode(found[1])
    return ended


def _children() -> list[int]:
    """List this process's children. Not every kernel has the `children` file, so each process's parent is read."""
    try:
        os.waitpid(-1, os.WNOHANG)
        names = os.listdir("/proc")
    except (ChildProcessError, FileNotFoundError):
        return []
    found = []
    for name in filter(str.isdigit, names):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def _kill(pid: int) -> bool:
    """Kill a process, and return whether that was allowed."""
    with suppress(OSError):
        os.kill(pid, signal.SIGKILL)
        return True
    return False


def _execute(parent: int) -> int:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # Python ignores these two, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    try:
        if os.getppid() == parent:
            os.execvp(sys.argv[2], sys.argv[2:])
    except OSError as error:
        print(f"cannot run {sys.argv[2]}: {error.strerror}", file=sys.stderr, flush=True)
    return 127


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    # There are two guards, one inside the other, since Ray and asyncio end a child with SIGKILL. The other cleans up.
    sys.exit(_guard(int(sys.argv[1]), lambda outer: _guard(outer, _execute, _GRACE), 2 * _GRACE))
