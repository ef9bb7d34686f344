"""Starts and kills whole process trees, identified only by session, or by process id and start time."""

import os
import subprocess
import sys
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil


def spawn(command: Sequence[str], environment: Mapping[str, str], log: Path) -> "subprocess.Popen[bytes]":
    """Start a process in its own session. It dies with the calling thread, so call this from a long-lived one."""
    log.parent.mkdir(parents=True, exist_ok=True)
    launcher = [sys.executable, "-I", "-S", str(Path(__file__).with_name("parent_death_signal.py")), str(os.getpid())]
    with log.open("ab") as output:
        return subprocess.Popen(
            [*launcher, *command],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def family(pid: int) -> list[psutil.Process]:
    """List the processes in the session that `pid` started, and their descendants."""
    found: dict[int, psutil.Process] = {}
    for other in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getsid(other) == pid and other not in found:
                process = psutil.Process(other)
                found |= {relative.pid: relative for relative in (process, *process.children(recursive=True))}
    return list(found.values())


def kill(processes: Iterable[psutil.Process]) -> None:
    """Kill processes, and wait until they have released their files and sockets."""
    processes, deadline = list(processes), time.monotonic() + 10
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    for process in processes:
        with suppress(psutil.Error):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.005)


def identity(pid: int) -> tuple[int, float]:
    """Return a process's id and start time, which distinguish it from any later process with the same id."""
    return pid, psutil.Process(pid).create_time()


def identities_in(sessions: Collection[int], known: Iterable[tuple[int, float]] = ()) -> list[tuple[int, float]]:
    """Return the identity of every process in these sessions.

    The leaders alone would not do: a leader dies with its supervisor, and the session's id may be reused by then.
    `known` is the previous result, whose processes are not looked up again.
    """
    found, started = [], dict(known)
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) in sessions:
                found.append((pid, started[pid]) if pid in started else identity(pid))
    return found


def kill_survivors(identities: Collection[Sequence[float]], private_folder: Path | None) -> None:
    """Kill the processes that a killed supervisor left running, given the identities that it recorded.

    One that started after the last record is known by its session, together with the supervisor's `private_folder` in
    its command line.
    """
    for pid, started in identities:
        with suppress(OSError, psutil.Error):
            session = os.getsid(int(pid))
            if identity(int(pid))[1] == started:
                kill(family(session))
    if not private_folder:
        return
    # An id that still names a process has passed to another, and so has the session with that id.
    for pid, _ in identities_in({int(pid) for pid, _ in identities if not psutil.pid_exists(int(pid))}):
        with suppress(OSError, psutil.Error):
            if any(f"{private_folder.absolute()}/" in word for word in psutil.Process(pid).cmdline()):
                kill(family(os.getsid(pid)))
