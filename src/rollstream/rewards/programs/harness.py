"""The child process of the `code` reward, which runs one program and one test under resource limits.

It is run as `python harness.py JOB_FD REPORT_FD`, and imports nothing of rollstream. It reports the job's token only
after the test's last line, so a program that exits early has failed, even with status 0. Any text after the token
says why the test itself is at fault.
"""

import __future__

import builtins
import importlib.util
import json
import os
import resource
import signal
import sys
import types
from collections import deque
from contextlib import suppress
from typing import Any, NoReturn

_PROGRAM_FILE = "solution.py"
_PLAIN_TYPES = (bool, int, float, complex, str, bytes, type(None))
_CONTAINER_TYPES = (list, tuple, set, frozenset, dict, deque)
# No value that a test expects equals two of these.
_PROBES = (object(), -7046029254386353131, 0.7390851332151607, "\x00probe", ["\x00probe"], ("\x00probe",), None)


class _TestBuiltins(dict[str, Any]):
    """The names that a test sees besides its own: Python's builtins, and then the program's variables."""

    def __init__(self, program: dict[str, Any]) -> None:
        super().__init__(vars(builtins), __asserted__=self._count, __compared__=_refuse_always_equal)
        self._program, self.assertions = program, 0

    def __missing__(self, name: str) -> Any:
        return self._program[name]

    def yield_to_program(self, wanted: list[str]) -> None:
        """Let the program's functions replace builtins only if the test uses no other, as when it must write `sum`."""
        offered = [name for name in wanted if callable(self._program.get(name))]
        if all(name in self for name in offered):
            for name in offered:
                del self[name]

    def _count(self) -> None:
        self.assertions += 1


def _refuse_always_equal(operand: Any) -> Any:
    """Return the operand of a comparison, unless it is or contains an object that claims to equal anything."""
    pending, seen = [operand], set()
    while pending:
        value = pending.pop()
        if type(value) in _PLAIN_TYPES or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, _CONTAINER_TYPES):
            pending += [*value, *value.values()] if isinstance(value, dict) else value
        if type(value) not in _CONTAINER_TYPES and sum(_equals(value, probe) for probe in _PROBES) > 1:
            raise AssertionError("the value equals anything")
    return operand


def _equals(value: Any, probe: Any) -> bool:
    try:
        result = value == probe
        return isinstance(result, int) and bool(result)
    except Exception:
        return False


def _raised_by_program(traceback: types.TracebackType | None) -> bool:
    while traceback and traceback.tb_frame.f_code.co_filename != _PROGRAM_FILE:
        traceback = traceback.tb_next
    return traceback is not None


def _pass_unittest(cases: list[Any]) -> bool:
    """Run `TestCase` classes and plain test functions. A skip is a failure if the program raised it."""
    import unittest

    class GuardedResult(unittest.TestResult):
        def addSkip(self, test: unittest.TestCase, reason: str) -> None:
            if _raised_by_program(sys.exc_info()[2]):
                self.failures.append((test, reason))

    def call(function: Any) -> None:
        if isinstance(result := function(), types.CoroutineType):
            import asyncio

            asyncio.run(result)

    suite, outcome = unittest.TestSuite(), GuardedResult()
    for case in cases:
        if isinstance(case, type):
            suite.addTest(unittest.defaultTestLoader.loadTestsFromTestCase(case))
        else:
            suite.addTest(unittest.FunctionTestCase(lambda case=case: call(case)))  # type: ignore[misc]
    return suite.run(outcome).wasSuccessful()


def _pass_pytest() -> bool:
    """Run pytest on the module `solution_tests`. A skip is a failure if the program raised it."""
    import pytest

    class SkipGuard:
        tripped = False

        def pytest_runtest_makereport(self, call: Any) -> None:
            if call.excinfo and _raised_by_program(call.excinfo.tb):
                self.tripped |= call.excinfo.typename in ("Skipped", "SkipTest", "XFailed")

        def pytest_keyboard_interrupt(self) -> None:
            self.tripped = True  # `pytest.exit` comes here too, and may set any status.

    with open("test_solution.py", "w") as file:
        file.write("from solution_tests import *")
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = ["-x", "--tb=no", "--assert=plain", "--noconftest", "-p", "no:cacheprovider", "-c", os.devnull]
    status = pytest.main([*options, "--rootdir=.", "test_solution.py"], [guard := SkipGuard()])
    return status in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED) and not guard.tripped


def _pass_test(test: dict[str, Any], program: dict[str, Any], shared: _TestBuiltins) -> bool:
    """Run a test in a module of its own, so that the test and the program cannot replace each other's functions."""
    module = sys.modules["solution_tests"] = types.ModuleType("solution_tests")
    names = vars(module)
    # A test that was written to follow the program in one file patches the program's names under its own `__name__`.
    names["__builtins__"], names["__name__"] = shared, "solution"
    shared.yield_to_program(test["wanted"])
    for statement in test["statements"]:
        exec(compile(statement, "test.py", "exec", __future__.annotations.compiler_flag), names)
        # The program may rely on a class that the test defines, such as the node of a linked list.
        program.update({name: names[name] for name in names.keys() - program.keys() - shared.keys()})
    if test["needs_pytest"]:
        # The test's `from solution import *` may have brought in tests that the program wrote for itself.
        names["__all__"] = [n for n in names if n in test["cases"] or not n.startswith(("test", "Test", "__"))]
        return _pass_pytest()
    return not test["cases"] or _pass_unittest([names[name] for name in test["cases"]])


def main(job_fd: int, report_fd: int) -> None:
    with open(job_fd, "rb") as file:
        job = json.load(file)
    test = job["test"]

    def finish(fault: str = "") -> NoReturn:
        os.write(report_fd, (job["token"] + fault).encode())
        os._exit(0)

    for name in test["imports"] if test else ():
        if importlib.util.find_spec(name) is None:
            finish(f"needs the module {name!r}: install it where the reward runs, or import the program as `solution`")
    if test and test["needs_pytest"]:
        importlib.import_module("pytest")  # Its import is not the program's time.
    for limit, value in (
        (resource.RLIMIT_DATA, job["memory"]),
        (resource.RLIMIT_FSIZE, job["output"]),
        (resource.RLIMIT_CPU, int(job["seconds"]) + 5),  # This ends the program if the scorer is killed meanwhile.
        (resource.RLIMIT_CORE, 0),
    ):
        with suppress(ValueError, OSError):  # A lower limit is in force, or the system has no such limit.
            resource.setrlimit(limit, (value, value))
    # With a test, the program runs as an imported module, so that its `if __name__ == "__main__"` part does not run.
    module = types.ModuleType("solution" if test else "__main__")
    sys.modules[module.__name__], sys.argv = module, [_PROGRAM_FILE]
    shared = _TestBuiltins(vars(module))
    os.write(report_fd, b"started ")
    signal.setitimer(signal.ITIMER_REAL, job["seconds"])
    for part in job["program"]:
        exec(compile(part, _PROGRAM_FILE, "exec"), vars(module))
    if test:
        if _pass_test(test, vars(module), shared):
            finish("" if shared.assertions else "checks nothing: it ran to its end without reaching an assertion")
        os._exit(1)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
