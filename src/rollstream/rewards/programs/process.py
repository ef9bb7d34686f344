"""Runs one test of a program in a new process, under limits on its time, memory and output."""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from rollstream.errors import RollstreamError
from rollstream.rewards.programs.assertions import CodeTest
from rollstream.rewards.programs.suite import StdioTest

_HARNESS = Path(__file__).with_name("harness.py")
_MAX_OUTPUT_BYTES = 16 << 20
# The harness times the program from its first line. These extra seconds cover Python's start and a cancelled alarm.
_GRACE = 3.0
_PYTEST_GRACE = 10.0


class BrokenTestError(Exception):
    """A test turned out to be unable to grade any program."""


def passes(program: tuple[str, ...], test: CodeTest | StdioTest, seconds: float, megabytes: int) -> bool:
    """Run one test in a new process, and return whether it passed. Raises TimeoutExpired after `seconds`."""
    with (
        tempfile.TemporaryDirectory(prefix="rollstream-code-", ignore_cleanup_errors=True) as folder,
        tempfile.TemporaryFile() as job,
        tempfile.TemporaryFile() as report,
        tempfile.TemporaryFile() as stdin,
        tempfile.TemporaryFile() as stdout,
    ):
        token = secrets.token_hex(8)
        limits = {"seconds": seconds, "memory": megabytes << 20, "output": _MAX_OUTPUT_BYTES}
        test_code, test_input = (test._asdict(), "") if isinstance(test, CodeTest) else (None, test.input)
        job.write(json.dumps({"program": program, "test": test_code, "token": token} | limits).encode())
        stdin.write(test_input.encode(errors="replace"))
        job.seek(0)
        stdin.seek(0)
        descriptors = (job.fileno(), report.fileno())
        process = subprocess.Popen(
            [sys.executable, "-I", "-X", "utf8", _HARNESS, *map(str, descriptors)],
            stdin=stdin,
            stdout=stdout,
            stderr=subprocess.DEVNULL,
            pass_fds=descriptors,
            cwd=folder,
            env={"HOME": folder, "TMPDIR": folder, "PATH": os.defpath, "OMP_NUM_THREADS": "1"},
            process_group=0,
        )
        try:
            status = process.wait(seconds + (_PYTEST_GRACE if test_code and test_code["needs_pytest"] else _GRACE))
        except subprocess.TimeoutExpired:
            status = -signal.SIGALRM
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if not (reported := os.pread(report.fileno(), 1000, 0).decode(errors="replace")):
            raise RollstreamError(f"Python did not start for the tests (exit status {status})")
        if status == -signal.SIGALRM:
            raise subprocess.TimeoutExpired("the program", seconds)
        if isinstance(test, CodeTest):
            _, ended, fault = reported.partition(token)
            if fault:
                raise BrokenTestError(fault)
            return bool(ended)
        printed = os.pread(stdout.fileno(), _MAX_OUTPUT_BYTES, 0).decode(errors="replace")
        return status == 0 and _lines(printed) == _lines(test.output)


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]
