"""Reads a task's tests and its own solution from its row, in the shapes that the usual data sets have."""

import ast
import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from rollstream.errors import PermanentError
from rollstream.rewards.programs.assertions import CodeTest, prepare
from rollstream.rewards.programs.source import statements
from rollstream.rewards.programs.starter_code import StarterCode, starter_code_of
from rollstream.wire import Task

_TEST_COLUMNS = [
    ("tests",),
    ("test",),
    ("test_list",),
    ("test_cases",),
    ("test_code",),
    ("unit_tests",),
    ("input_output",),
    ("public_tests", "private_tests", "generated_tests"),
]
"""The usual columns of tests. The first group that a row has is used, with all of its columns."""
_SETUP_COLUMNS = ("test_imports", "test_setup_code")
_ENTRY_POINT_KEYS = ("entry_point", "fn_name", "func_name", "function_name")
_OUTPUT_KEYS = ("output", "outputs", "expected_output", "expected")
_SOLUTION_COLUMNS = ("canonical_solution", "code", "solution", "reference_solution", "solutions")


class StdioTest(NamedTuple):
    """A test of a whole program: what it reads, and what it must print."""

    input: str
    output: str


class Suite(NamedTuple):
    """A task's tests, with the code that its prompt gives."""

    tests: list[CodeTest | StdioTest]
    starter: StarterCode | None


def suite_of(task: Task, field: str) -> Suite:
    """Return the task's tests. A broken test is the task's fault, so it raises PermanentError."""
    row, starter = task.data, starter_code_of(task)
    entry_point = _first(row, _ENTRY_POINT_KEYS)
    # The tests get the prompt's own helpers, so that a program cannot pass by changing those.
    setup = [starter.helpers if starter else "", *(_as_text(_decoded(row.get(key) or "")) for key in _SETUP_COLUMNS)]
    tests: list[CodeTest | StdioTest] = []
    try:
        for cell in _test_cells(task, field):
            for test in _tests_in(_decoded(cell), entry_point):
                called = entry_point or (starter.name if starter else None)
                tests.append(prepare(test, "\n".join(setup), called) if isinstance(test, str) else test)
    except (ValueError, TypeError, RecursionError) as error:
        raise PermanentError(f"a test of task {task.id!r} {error}") from None
    if not tests:
        raise PermanentError(
            f"task {task.id!r} has no tests in its field {field!r}: name their column as the reward's `field`. "
            f"Its row has {', '.join(map(repr, row)) or 'no other columns'}"
        )
    if all(isinstance(test, StdioTest) and not test.output.strip() for test in tests):
        raise PermanentError(f"the tests of task {task.id!r} check nothing: all of them expect no output")
    return Suite(tests, starter)


def solution_of(task: Task) -> str | None:
    """Return the row's own solution as a reply, or None if it has none in Python."""
    starter = starter_code_of(task)
    for cell in [*(task.data.get(column) for column in _SOLUTION_COLUMNS), task.reference]:
        cell = _decoded(cell)
        for text in cell if isinstance(cell, list) else [cell]:
            if not isinstance(text, str) or not text.strip():
                continue
            if "```" in text and not statements(text):
                return text
            # A reference such as `42` or `Paris` is Python too, but no program.
            is_program = any(not isinstance(node, ast.Expr) or "(" in text for node in statements(text))
            if is_program or (starter and "return" in text and starter.completed(text)):
                return f"```python\n{text}\n```"
    return None


def _test_cells(task: Task, field: str) -> list[Any]:
    row = task.data
    for columns in _TEST_COLUMNS if field == "tests" else [(field,)]:
        if cells := [row[column] for column in columns if row.get(column)]:
            return cells
    if field != "tests":
        return []
    if row.get("inputs") and row.get("outputs"):
        return [{key: _decoded(row[key]) for key in ("inputs", "outputs")}]
    reference = _decoded(task.reference)  # Data sets in verl's shape keep their tests as the ground truth.
    return [reference] if isinstance(reference, dict) and "inputs" in reference else []


def _tests_in(cell: Any, entry_point: str | None) -> Iterator[str | StdioTest]:
    """Yield the source of each test in a cell, or its input and output."""
    for item in cell if isinstance(cell, list) else [cell]:
        if isinstance(item, str):
            yield item
            continue
        given, expected = _first(item, ("input", "inputs")), _first(item, _OUTPUT_KEYS)
        if given is None or expected is None or item.get("testtype") not in (None, "stdin"):
            raise ValueError(f"is neither code nor input and output: {item!r:.80}")
        function = _first(item, _ENTRY_POINT_KEYS) or entry_point
        # A cell that is one map holds all the inputs in a list, and all the outputs in another.
        in_columns = item is cell and isinstance(given, list) and isinstance(expected, list)
        if in_columns and len(given) != len(expected):
            raise ValueError(f"has {len(given)} inputs and {len(expected)} outputs")
        for one, other in zip(given, expected, strict=True) if in_columns else [(given, expected)]:
            if function:
                yield _call_test(function, one, other, wrapped=bool(item.get("fn_name")))
            else:
                yield StdioTest(_as_text(one), _as_text(other))


def _call_test(function: str, arguments: Any, expected: Any, *, wrapped: bool) -> str:
    """Return a test that calls a function, or that method of a class `Solution`, and compares its result as JSON.

    With `wrapped`, a list of one value also stands for that value, as in APPS.
    """
    accepted = [expected, *expected] if wrapped and isinstance(expected, list) and len(expected) == 1 else [expected]
    values = json.dumps([arguments if isinstance(arguments, list) else [arguments], accepted])
    method = f"\nexcept NameError: _function = Solution().{function}" if function.isidentifier() else "\nfinally: pass"
    return (
        f"import json as _json\n_arguments, _accepted = _json.loads({values!r})\ntry: _function = {function}{method}\n"
        "assert _json.loads(_json.dumps(_function(*_arguments))) in _accepted"
    )


def _first(row: Any, keys: tuple[str, ...]) -> Any:
    return next((row[key] for key in keys if row.get(key) is not None), None) if isinstance(row, dict) else None


def _as_text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _decoded(cell: Any) -> Any:
    """Return the list or map that a cell holds as text, as a CSV file's does, or else the cell."""
    return _literal(cell) if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{") else cell


@lru_cache(maxsize=16)  # Such a cell may have megabytes, and is read for each of its task's samples.
def _literal(text: str) -> Any:
    for read in (json.loads, ast.literal_eval):
        try:
            return read(text)
        except (ValueError, SyntaxError, RecursionError):
            continue
    return text
