"""Takes one program out of a reply, which may also hold drafts, examples of use and their output."""

import ast
import builtins
import re
import textwrap
from collections.abc import Set
from typing import NamedTuple

from rollstream.rewards.programs.source import Definition, names_bound, names_read, statements
from rollstream.rewards.programs.starter_code import StarterCode

# In the middle of a line, only a fence that names Python opens a block. A fence within a line of code closes none.
_BLOCK = re.compile(
    r"(?ims)(?:^[ \t]*+```+|```(?=py\w*+[ \t\r]*+\n))[ \t]*+(\w*+)[^\n`]*+\n(.*?)(?:^[ \t]*+```|```[ \t\r]*+$|\Z)"
)
_DEFINED = re.compile(r"(?m)^(?:(?:async +)?def +(\w++)|class +(\w++)|(\w++) *+=(?!=))")
_READS_INPUT = re.compile(r"\binput\b|\bstdin\b|\bopen\(0|\bfileinput\b")
_PRINTS = re.compile(r"\bprint\b|\bstdout\b")
_PYTHON = ("py", "py3", "python", "python3")
_MAX_BLOCKS = 32


class Program(NamedTuple):
    """The source to run, in parts that share one module."""

    parts: tuple[str, ...]
    """The parts in order, or () if the reply has no program."""
    recognised: bool
    """Whether the reply has a fenced block, has what the tests want, or is the body of the prompt's function."""


def program_in(reply: str, wanted: Set[str], starter: StarterCode | None) -> Program:
    """Return the last block that defines a name that the tests want, with what it needs from the other blocks.

    With no names wanted, the tests give input, and the block is the last that reads any and prints.
    """
    # A test's `max` is the builtin, unless the test calls nothing else. So `max = f(x)` is an example of use.
    wanted = {name for name in wanted if not hasattr(builtins, name)} or wanted
    fenced = _blocks(reply)
    # The text before any fence is code too if the prompt opened its block.
    bare = [reply.partition("\n```")[0].removeprefix("<answer>").partition("</answer>")[0]]
    blocks = next((kind for kind in fenced if _solutions(kind, wanted)), fenced[0] if fenced else bare)
    if not (solutions := _solutions(blocks, wanted)) and _solutions(bare, wanted) and statements(bare[0]):
        blocks = solutions = bare
    if starter and not solutions:
        # A block that calls the function, and is whole without it, is an example of its use.
        bodies = [block for block in blocks if not names_read(*statements(block)) & {starter.name}] or blocks
        if completed := next(filter(None, map(starter.completed, filter(str.strip, [bodies[-1], *bare]))), None):
            return Program((completed,), True)
    chosen = (solutions or blocks)[-1]
    source = textwrap.dedent(chosen).lstrip(" ")
    if not (body := statements(source)):
        return Program((), bool(fenced))
    others = [node for block in blocks if block is not chosen for node in statements(textwrap.dedent(block))]
    needed = _needed(others, (names_read(*body) | wanted), names_bound(*body))
    # A definition that the tests want may build on the chosen block, so it runs after it.
    before, after = ([text for names, text in needed if bool(names & wanted) == last] for last in (False, True))
    return Program((*([starter.source] if starter else []), *before, source, *after), bool(fenced or solutions))


def _blocks(reply: str) -> list[list[str]]:
    """Return the fenced blocks that name Python, and then those that name no language. An empty kind is left out.

    Beside a Python block, one with no language is usually the program's output.
    """
    blocks = [(language.lower(), text) for language, text in _BLOCK.findall(reply) if text.strip()]
    kinds = [[text for language, text in blocks if language in names] for names in (_PYTHON, ("",))]
    return [kind[-_MAX_BLOCKS:] for kind in kinds if kind]


def _solutions(blocks: list[str], wanted: Set[str]) -> list[str]:
    """Return the blocks that may be the program. An explanation that quotes a part of it is no new version."""
    if not wanted:
        reading = list(filter(_READS_INPUT.search, blocks))
        return list(filter(_PRINTS.search, reading)) or reading
    defining = [block for block in blocks if _defined(block) & wanted]
    return [block for i, block in enumerate(defining) if not any(_is_excerpt(block, whole) for whole in defining[:i])]


def _is_excerpt(block: str, whole: str) -> bool:
    """Return whether a block is a piece of another that stops in the middle of a definition."""
    rest = textwrap.dedent(whole).partition(textwrap.dedent(block).strip())[2]
    return bool(re.match(r"\s*\n[ \t]++\S", rest))


def _defined(block: str) -> set[str]:
    """Return the names that a block defines. It is not parsed, so a broken last version still counts as the last."""
    return {"".join(names) for names in _DEFINED.findall(textwrap.dedent(block).lstrip(" "))}


def _needed(others: list[ast.stmt], read: set[str], bound: set[str]) -> list[tuple[set[str], str]]:
    """Return the names and the source of the last definition among `others` of each name that is read but unbound."""
    latest = {
        name: node
        for node in others
        if isinstance(node, Definition | ast.Import | ast.ImportFrom | ast.Assign | ast.AnnAssign)
        # An assignment that calls the program is an example of its use, whose variable only shares a name.
        and (isinstance(node, Definition) or not names_read(node) & bound)
        for name in names_bound(node)
    }
    taken: set[ast.stmt] = set()
    while missing := {latest[name] for name in (read - bound) & latest.keys()} - taken:
        taken |= missing
        read = read | names_read(*missing)
    return [(names_bound(node), ast.unparse(node)) for node in others if node in taken]
