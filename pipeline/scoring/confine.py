"""Runs a function in a forked child under hard limits, so that nothing it does can harm or outlast its caller."""

import ctypes
import os
import random
import resource
import select
import signal
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import numpy as np
import psutil

from rollstream.errors import RollstreamError

_PR_SET_PDEATHSIG = 1
_TICK_INTERVAL = 0.5
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def confined(work: Callable[[], bytes], seconds: float, memory: int, tick: Callable[[], None]) -> bytes:
    """Run `work` in a forked child, limited to `seconds` and to `memory` more bytes, and return its result.

    `tick` is called twice a second meanwhile, and may raise to kill the child. Raises RollstreamError if the child
    times out or dies.
    """
    reading, writing = os.pipe()
    parent = os.getpid()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # The other thread only sends heartbeats.
        pid = os.fork()
    if not pid:
        _child(work, writing, parent, memory)
    os.close(writing)
    try:
        answer = _read_answer(reading, seconds, tick)
    finally:
        os.close(reading)
        status = _kill_and_reap(pid)
    if answer is None:
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        raise RollstreamError(f"its process {how}")
    return answer


def _child(work: Callable[[], bytes], pipe: int, parent: int, memory: int) -> NoReturn:
    """Run `work` in the forked child, write its result to the pipe, and exit."""
    try:
        os.setpgid(0, 0)
        if _prctl:
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == parent:
            signal.set_wakeup_fd(-1)  # Otherwise the parent's event loop would receive the child's signals.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            random.seed()
            np.random.seed()
            _set_limits(memory)
            answer = work()
            for stream in (sys.stdout, sys.stderr):
                stream.flush()
            with open(pipe, "wb") as file:
                file.write(len(answer).to_bytes(8) + answer)
    finally:
        os._exit(1)


def _set_limits(memory: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError, OSError):  # A lower limit is in force, or the system has no such limit.
        limit = memory + getattr(psutil.Process().memory_info(), "data", 0)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def _read_answer(pipe: int, seconds: float, tick: Callable[[], None]) -> bytes | None:
    """Read the child's result from the pipe, or return None if the pipe closes first.

    The result is prefixed with its length, since the child's own children may keep the pipe open.
    """
    data, poll = bytearray(), select.poll()
    poll.register(pipe, select.POLLIN)
    deadline, due = time.monotonic() + seconds, time.monotonic() + _TICK_INTERVAL
    while len(data) < 8 + int.from_bytes(data[:8]):
        if poll.poll(max(0, min(due, deadline) - time.monotonic()) * 1000):
            if not (chunk := os.read(pipe, 1 << 16)):
                return None
            data += chunk
        elif time.monotonic() >= deadline:
            raise RollstreamError(f"timed out after {seconds:g} s")
        elif time.monotonic() >= due:
            tick()
            due = time.monotonic() + _TICK_INTERVAL
    return bytes(data[8:])


def _kill_and_reap(pid: int) -> int:
    """Kill the child and whatever it has started. Returns its exit status."""
    with suppress(psutil.Error):
        for descendant in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()
    for kill in (os.killpg, os.kill):
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
