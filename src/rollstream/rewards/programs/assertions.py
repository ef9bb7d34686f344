"""Prepares a test that is Python source: finds what in it must be called, and marks what it asserts."""

import ast
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from rollstream.rewards.programs.source import Definition, Function, free_names, names_bound, names_read, parse

_PYTEST_HOOKS = {"setup_function", "setup_module", "teardown_function", "teardown_module"}


class CodeTest(NamedTuple):
    """A test that is ready for the harness."""

    statements: tuple[str, ...]
    """Its top-level statements. They call `__asserted__` at each assertion, and `__compared__` on each operand."""
    cases: tuple[str, ...]
    """The names of its test functions and classes, which are run after the statements."""
    needs_pytest: bool
    imports: tuple[str, ...]
    """The modules that it imports at its top level."""
    wanted: tuple[str, ...]
    """The names that it uses and does not define, among which are those of the program."""


@lru_cache(maxsize=1024)  # A task's tests are checked for each of its samples.
def prepare(source: str, setup: str = "", entry_point: str | None = None) -> CodeTest:
    """Prepare a test, which runs after `setup`. Raises ValueError if it is not Python, or checks nothing."""
    try:
        body = [*parse(setup).body, *_without_runners(tree := parse(source).body, _runners(tree))]
    except SyntaxError as error:
        raise ValueError(f"is not Python: {error}") from None
    body += _call_of_check(body, entry_point)
    read = names_read(*body)
    cases: list[Definition] = []
    for node in body:
        if isinstance(node, Definition) and _is_case(node, read, {case.name for case in cases}):
            cases.append(node)
    # `from __future__` is valid only at the top of a module, which the set-up may have taken.
    wanted = free_names(*(node for node in body if _imported(node) != ["__future__"]))
    wanted |= {alias.name for node in body if _imported(node) == ["solution"] for alias in getattr(node, "names", ())}
    module = ast.Module(body, [])
    _AssertionMarker(guard_operands="ANY" not in source).visit(module)
    ast.fix_missing_locations(module)
    if "__asserted__" not in _reachable_names(module.body, cases):
        raise ValueError("checks nothing: it reaches no assertion that could fail")
    imports = {name for node in body for name in _imported(node)} - {"solution"}
    needs_pytest = bool(cases) and bool(
        "pytest" in imports or _PYTEST_HOOKS & names_bound(*body) or any(map(_is_pytest_only, cases))
    )
    return CodeTest(
        tuple(map(ast.unparse, module.body)),
        tuple(dict.fromkeys(case.name for case in cases)),
        needs_pytest,
        tuple(sorted(imports | ({"pytest"} if needs_pytest else set()))),
        tuple(sorted(wanted)),
    )


def _runners(body: list[ast.stmt]) -> set[str]:
    """Return the names by which a test may start unittest or pytest."""
    imported = [node for node in body if isinstance(node, ast.ImportFrom) and node.module in ("unittest", "pytest")]
    return {"unittest.main", "pytest.main"} | ({"main"} & names_bound(*imported))


def _without_runners(body: list[ast.stmt], runners: set[str]) -> Iterator[ast.stmt]:
    """Yield a test's statements as if it ran as a script, but for the calls that start unittest or pytest."""
    for node in body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            yield from _without_runners(node.body, runners)
        elif isinstance(node, Definition) or not runners & set(_called(node)):
            yield node


def _call_of_check(body: list[ast.stmt], entry_point: str | None) -> list[ast.stmt]:
    """Return the call of `check(candidate)`, if the test defines that function and leaves calling it to us."""
    checks = [node for node in body if isinstance(node, ast.FunctionDef) and node.name == "check"]
    if not checks or "check" in names_read(*body) or _required(checks[-1]) > 1:
        return []
    if not checks[-1].args.args:
        return parse("check()").body
    if entry_point is None:
        raise ValueError("defines `check(candidate)`, and the row has no `entry_point` to call it with")
    try:
        return parse(f"check({entry_point})").body
    except SyntaxError:
        raise ValueError(f"has an `entry_point` that is not a name: {entry_point!r:.80}") from None


def _is_case(node: Definition, read: set[str], earlier: set[str]) -> bool:
    if isinstance(node, ast.ClassDef):
        has_tests = any(isinstance(child, Function) and child.name.startswith("test") for child in node.body)
        inherits_tests = bool(names_read(*node.bases) & earlier)
        return bool(node.bases and has_tests) or inherits_tests or node.name.startswith("Test")
    # A function with parameters that the test calls itself is a helper. Otherwise pytest supplies them.
    return node.name.startswith("test") and not (_required(node) and node.name in read)


def _is_pytest_only(case: Definition) -> bool:
    if isinstance(case, ast.ClassDef):
        return not any(ast.unparse(base).endswith("TestCase") for base in case.bases)
    return bool(_required(case))


def _required(function: Function) -> int:
    return len(function.args.posonlyargs + function.args.args) - len(function.args.defaults)


def _imported(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return [(node.module or "solution").partition(".")[0]]
    return [alias.name.partition(".")[0] for alias in node.names] if isinstance(node, ast.Import) else []


def _called(*nodes: ast.AST) -> list[str]:
    return [ast.unparse(call.func) for node in nodes for call in ast.walk(node) if isinstance(call, ast.Call)]


def _reachable_names(body: list[ast.stmt], cases: list[Definition]) -> set[str]:
    """Return the names that are read by the top-level code, the cases, and the definitions that those lead to."""
    unreached = [node for node in body if isinstance(node, Definition) and node not in cases]
    read = names_read(*(node for node in body if node not in unreached))
    while reached := [node for node in unreached if node.name in read]:
        unreached = [node for node in unreached if node not in reached]
        read |= names_read(*reached)
    return read


def _is_assertion_call(name: str) -> bool:
    return name.rpartition(".")[2].startswith("assert") or name in ("pytest.raises", "raises", "pytest.warns")


def _always_fails(node: ast.stmt) -> bool:
    if isinstance(node, ast.Assert):
        return isinstance(node.test, ast.Constant) and not node.test.value
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return ast.unparse(node.value.func) in ("self.fail", "pytest.fail", "sys.exit", "exit")
    return isinstance(node, ast.Raise)


def _is_assertion(node: ast.stmt) -> bool:
    """Return whether a statement can fail because of what the program does, by design."""
    if isinstance(node, ast.Assert):
        return bool(names_read(node.test)) and not isinstance(node.test, ast.Tuple)
    if isinstance(node, ast.If):
        return any(map(_always_fails, node.body + node.orelse))
    if isinstance(node, ast.Try):
        handled = [child for handler in node.handlers for child in handler.body]
        return any(map(_always_fails, node.orelse + handled + ([] if _hides_failures(node) else node.body)))
    if isinstance(node, ast.With):
        return any(map(_is_assertion_call, _called(*node.items)))
    return isinstance(node, ast.Expr | ast.Return | ast.Assign) and any(map(_is_assertion_call, _called(node)))


def _hides_failures(node: ast.Try) -> bool:
    """Return whether a `try` catches a failed assertion and goes on."""
    return any(
        (not handler.type or names_read(handler.type) & {"AssertionError", "Exception", "BaseException"})
        and not any(map(_always_fails, handler.body))
        for handler in node.handlers
    )


class _AssertionMarker(ast.NodeTransformer):
    """Adds the calls through which the harness counts assertions, and sees the values that they compare."""

    def __init__(self, guard_operands: bool) -> None:
        self._guard_operands, self._hidden = guard_operands, False

    def visit(self, node: ast.AST) -> ast.AST | list[ast.AST]:
        counts = isinstance(node, ast.stmt) and not self._hidden and _is_assertion(node)
        outer, self._hidden = self._hidden, self._hidden or (isinstance(node, ast.Try) and _hides_failures(node))
        self.generic_visit(node)
        self._hidden = outer
        if isinstance(node, ast.Compare):
            node.left, *node.comparators = map(self._guarded, [node.left, *node.comparators])
        elif isinstance(node, ast.Call) and _is_assertion_call(ast.unparse(node.func)):
            node.args = list(map(self._guarded, node.args))
        return [ast.Expr(ast.Call(ast.Name("__asserted__", ast.Load()), [], [])), node] if counts else node

    def _guarded(self, operand: ast.expr) -> ast.expr:
        if not self._guard_operands or isinstance(operand, ast.Starred) or not names_read(operand):
            return operand
        return ast.Call(ast.Name("__compared__", ast.Load()), [operand], [])
