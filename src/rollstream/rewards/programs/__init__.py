"""The `code` reward, which runs the Python in a response against its task's tests.

It guards against accidents: endless loops, memory, floods of output. It is no sandbox against code that means harm.
"""

import subprocess

from rollstream.errors import PermanentError
from rollstream.rewards.programs.assertions import CodeTest
from rollstream.rewards.programs.extraction import program_in
from rollstream.rewards.programs.process import BrokenTestError, passes
from rollstream.rewards.programs.starter_code import StarterCode
from rollstream.rewards.programs.suite import StdioTest, suite_of
from rollstream.rewards.thoughts import content_of
from rollstream.wire import Experience, Task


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
    """Return 1 if the response's program passes every test, else 0. This is not a sandbox.

    A test is Python with assertions, or an input with its output. Each gets a new process. docs/rewards.md lists the
    shapes of tests, and says what the process isolates.

    Args:
        response: The text with the program, in a fenced block or bare. Its thoughts are left out.
        task: The task, whose `data` holds a test or a list of tests.
        experience: If given, its `content` is graded, and it gets the metrics `timed_out` and `unparsed`: 1 if that has
            neither a block nor bare code that the tests could run.
        field: The key of the tests in `task.data`. The default also finds the usual others, such as `test_list`.
        partial: Whether to return the share of the tests that pass.
        seconds: The time limit of each test. A program that exceeds it fails that test and the remaining ones.
        megabytes: The memory limit of each test, in MiB.

    Raises:
        PermanentError: The task's tests are missing, are malformed, or check nothing.
    """
    tests, starter = suite_of(task, field)
    wanted = {name for test in tests if isinstance(test, CodeTest) for name in test.wanted}
    program = program_in(content_of(response, experience), wanted, starter)
    passed, timed_out = 0, False
    for test in tests if program.parts else ():
        try:
            good = passes(program.parts, test, seconds, megabytes)
        except subprocess.TimeoutExpired:
            good, timed_out = False, True
        except BrokenTestError as error:
            raise PermanentError(f"a test of task {task.id!r} {error}") from None
        passed += good
        # After a timeout the remaining tests count as failed, since an endless loop would take `seconds` for each.
        if timed_out or not (good or partial):
            break
    if passed == len(tests) and _pass_without_program(tests, starter, seconds, megabytes):
        raise PermanentError(
            f"a test of task {task.id!r} checks nothing: it passes with no program too. It may define the function "
            "itself, or ignore its own failures"
        )
    if experience is not None:
        experience.metrics |= {"unparsed": float(not program.recognised), "timed_out": float(timed_out)}
    return passed / len(tests) if partial else float(passed == len(tests))


def _pass_without_program(
    tests: list[CodeTest | StdioTest], starter: StarterCode | None, seconds: float, megabytes: int
) -> bool:
    """Return whether the prompt's own code, or none, passes every test. Their source cannot always show that."""
    stub = (starter.source if starter else "",)
    try:
        return all(isinstance(test, CodeTest) and passes(stub, test, seconds, megabytes) for test in tests)
    except (subprocess.TimeoutExpired, BrokenTestError):
        return False


# The mark tells `Plugin` that this built-in is too slow to call on the event loop.
code.blocks = True  # type: ignore[attr-defined]
