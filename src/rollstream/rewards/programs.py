"""The `code` reward, which runs the Python in a response against its task's tests.

It guards against accidents: endless loops, memory, floods of output. It is no sandbox against code that means harm.
"""

import json
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollstream.errors import PermanentError, RollstreamError
from rollstream.wire import Experience, Task

# In the middle of a line, only a fence that names Python opens a block.
_BLOCK = re.compile(r"(?ims)(?:^[ \t]*```|```(?=py\w*[ \t\r]*\n))[ \t]*(\w*)[^\n]*\n(.*?)(?:```|\Z)")
_HARNESS = Path(__file__).with_name("harness.py")
_MAX_OUTPUT_BYTES = 16 << 20
# The harness times the program from its first line. These extra seconds cover Python's start and a cancelled alarm.
_GRACE = 3.0

Test = str | dict[str, str]


def code(
    response: str,
    task: Task,
    experience: Experience | None = None,
    *,
    field: str = "tests",
    partial: bool = False,
    seconds: float = 5,
    megabytes: int = 1024,
) -> float:
    """Return 1 if the response's last block of Python passes every test, else 0. This is not a sandbox.

    A test is Python that runs after the program and must not raise, or `{"input": …, "output": …}` for a program that
    reads and prints. Each test gets a new process. docs/rewards.md says what that isolates.

    Args:
        response: The text with the program. If it has no such block, all of it is run.
        task: The task, whose `data[field]` is a test or a list of tests.
        experience: If given, it gets the metrics `unparsed` (no fenced block) and `timed_out`.
        field: The key of the tests in `task.data`.
        partial: Whether to return the share of the tests that pass.
        seconds: The time limit of each test. A program that exceeds it fails that test and the remaining ones.
        megabytes: The memory limit of each test, in MiB.

    Raises:
        PermanentError: The task's tests are missing or malformed.
    """
    tests = _read_tests(task, field)
    blocks = _code_blocks(response)
    passed, timed_out = 0, False
    for test in tests:
        try:
            good = _passes(blocks[-1] if blocks else response, test, seconds, megabytes)
        except subprocess.TimeoutExpired:
            good, timed_out = False, True
        passed += good
        # After a timeout the remaining tests count as failed, since an endless loop would take `seconds` for each.
        if timed_out or not (good or partial):
            break
    if experience is not None:
        experience.metrics |= {"unparsed": float(not blocks), "timed_out": float(timed_out)}
    return passed / len(tests) if partial else float(passed == len(tests))


# The mark tells `Plugin` that this built-in is too slow to call on the event loop.
code.blocks = True  # type: ignore[attr-defined]


def _code_blocks(response: str) -> list[str]:
    """Return the fenced blocks that name Python or, if there are none, those that name no language.

    Beside a Python block, one with no language is usually the program's output.
    """
    blocks = [(language.lower(), textwrap.dedent(text)) for language, text in _BLOCK.findall(response)]
    named = [text for language, text in blocks if language in ("py", "python", "python3")]
    return named or [text for language, text in blocks if not language]


def _read_tests(task: Task, field: str) -> list[Test]:
    """Return the task's tests. A broken test is the task's fault, so it raises instead of failing the program."""
    found: Any = task.data.get(field)
    tests = found if isinstance(found, list) else [found]
    if not found:
        raise PermanentError(f"task {task.id!r} has no tests in its field {field!r}")
    for test in tests:
        if isinstance(test, str) and test.strip():
            try:
                compile(test, "<test>", "exec")
            except (SyntaxError, ValueError) as error:
                raise PermanentError(f"a test of task {task.id!r} is not Python: {error}") from None
        elif not (isinstance(test, dict) and all(isinstance(test.get(key), str) for key in ("input", "output"))):
            raise PermanentError(f"a test of task {task.id!r} is neither code nor input and output: {test!r:.80}")
    return tests


def _passes(program: str, test: Test, seconds: float, megabytes: int) -> bool:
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
        test_code, test_input = (test, "") if isinstance(test, str) else (None, test["input"])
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
            status = process.wait(seconds + _GRACE)
        except subprocess.TimeoutExpired:
            status = -signal.SIGALRM
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if not (reported := os.pread(report.fileno(), 100, 0).decode(errors="replace")):
            raise RollstreamError(f"Python did not start for the tests (exit status {status})")
        if status == -signal.SIGALRM:
            raise subprocess.TimeoutExpired("the program", seconds)
        if isinstance(test, str):
            return token in reported
        printed = os.pread(stdout.fileno(), _MAX_OUTPUT_BYTES, 0).decode(errors="replace")
        return status == 0 and _lines(printed) == _lines(test["output"])


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]
