"""Finds the unfinished function that a prompt asks the model to complete, as HumanEval's prompts do."""

import ast
import re
import textwrap
import typing
from functools import lru_cache
from typing import NamedTuple

from rollstream.rewards.programs.source import Function, free_names, statements
from rollstream.rewards.references import questions_of
from rollstream.wire import Task

_CODE_START = re.compile(r"(?m)^(?:import \w|from [\w.]+ import |def |async def |class |@\w)")
_MAX_STARTS = 4
_MAX_TRAILING_LINES = 30


class StarterCode(NamedTuple):
    """A prompt's code, which ends in a function that has a signature and perhaps a docstring, but no body."""

    source: str
    """The code, with `pass` as the body if there was nothing else."""
    name: str
    """The name of the function, or of its class."""
    indent: str
    """The indentation of the function's body."""
    helpers: str
    """The imports and the finished functions that come before it."""

    def completed(self, body: str) -> str | None:
        """Return the code with `body` as the rest of its function, or None if that is not Python."""
        body = body.lstrip("\r\n")
        # A reply may have lost the indentation of its first line, or of all. A base model goes on after the function.
        indented = [body] if body[:1].isspace() else [self.indent + body]
        indented += [textwrap.indent(textwrap.dedent(body), self.indent), re.split(r"\n(?=\S)", indented[0])[0]]
        return next((self.source + text for text in indented if statements(self.source + text)), None)


def starter_code_of(task: Task) -> StarterCode | None:
    """Return the starter code in a task's columns or its last user message, if it has any."""
    texts = [task.data.get("starter_code"), task.data.get("prompt"), *questions_of(task)[-1:]]
    return next((found for text in texts if isinstance(text, str) and (found := _starter_code_in(text))), None)


@lru_cache(maxsize=256)
def _starter_code_in(text: str) -> StarterCode | None:
    """Return the longest run of lines that is starter code. A task set's template may have put prose around it."""
    starts = [match.start() for match in _CODE_START.finditer(text)][:_MAX_STARTS]
    for start in dict.fromkeys([0, *starts] if starts else []):
        lines = text[start:].rstrip().splitlines()
        for end in range(len(lines), max(0, len(lines) - _MAX_TRAILING_LINES), -1):
            source, last = "\n".join(lines[:end]) + "\n", lines[end - 1]
            if last.rstrip().endswith(":"):
                source += last[: len(last) - len(last.lstrip())] + "    pass\n"
            if (body := statements(source)) and (function := _unfinished_function(body[-1])):
                line = source.splitlines()[function.body[0].lineno - 1]
                helpers = [node for node in body[:-1] if isinstance(node, ast.Import | ast.ImportFrom | Function)]
                # LeetCode's signatures use `List` and `Optional`, which its judge imports.
                needs_typing = free_names(*body) & set(typing.__all__)
                return StarterCode(
                    f"from typing import *\n{source}" if needs_typing else source,
                    getattr(body[-1], "name", ""),
                    line[: len(line) - len(line.lstrip())],
                    "\n".join(ast.unparse(node) for node in helpers if not _unfinished_function(node)),
                )
    return None


def _unfinished_function(node: ast.stmt) -> Function | None:
    node = node.body[-1] if isinstance(node, ast.ClassDef) else node
    if not isinstance(node, Function):
        return None
    empty = all(
        isinstance(child, ast.Pass | ast.Import | ast.ImportFrom)
        or (isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant))
        for child in node.body
    )
    return node if empty else None
