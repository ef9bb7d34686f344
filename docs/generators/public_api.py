"""Reads the public Python API from the source, and checks that its docstrings are complete.

griffe parses the source without importing it, so the result depends on neither the Python version nor the extras.
"""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

Public = griffe.Class | griffe.Function
Member = griffe.Attribute | griffe.Function


def load_exports(source: Path) -> dict[str, Public]:
    """Return the public classes and functions by their names under `rollstream`, such as `Run` or `rewards.math`.

    They are what the package's `__init__.py` imports. Of a module that it imports, they are the classes that the module
    defines and the names that it imports from rollstream in turn.
    """
    package = griffe.load("rollstream", search_paths=[source], allow_inspection=False)
    exports: dict[str, Public] = {}
    modules: dict[str, griffe.Module] = {}
    for name, path in package.imports.items():
        if path.startswith("rollstream.") and not name.startswith("_"):
            found = definition(package, path)
            (modules if found.is_module else exports)[name] = found
    for prefix, module in modules.items():
        paths = [member.path for member in module.members.values() if not member.is_alias and member.is_class]
        for path in (*paths, *module.imports.values()):
            if path.startswith("rollstream.") and (found := definition(package, path)) not in exports.values():
                exports[f"{prefix}.{found.name}"] = found
    return exports


def definition(scope: griffe.Object, path: str) -> Any:
    """Return the object at a dotted path within rollstream, following any imports to where it is defined."""
    found = scope.modules_collection[path]
    return found.final_target if found.is_alias else found


def twin_of(name: str) -> str | None:
    """Return the name of the blocking class or function that this one is the asyncio twin of, if it is one."""
    blocking = name.removeprefix("Async").removesuffix("_async")
    return None if blocking == name else blocking


def members(cls: griffe.Class) -> list[Member]:
    """Return a class's public fields, properties and methods, its own before the inherited ones.

    The fields of `Config` are left out, since config.md has them.
    """
    found = [*cls.members.values(), *(alias.final_target for alias in cls.inherited_members.values())]
    return [
        member
        for member in found
        if not member.name.startswith("_") and (cls.name != "Config" or "property" in member.labels)
    ]


def parameters(function: griffe.Function) -> dict[str, griffe.Parameter]:
    """Return a function's parameters but `self`, named as a docstring names them: `step`, `*args` or `**how`."""
    stars = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}
    return {stars.get(one.kind, "") + one.name: one for one in function.parameters if one.name != "self"}


def sections(documented: griffe.Object) -> list[griffe.DocstringSection]:
    """Parse a Google-style docstring."""
    options = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
    return documented.docstring.parse("google", **options) if documented.docstring else []


def problems(exports: dict[str, Public]) -> Iterator[str]:
    """Yield a sentence for each description that is missing or describes nothing."""
    for name, export in exports.items():
        blocking = exports.get(twin_of(name) or "")
        yield from _check(name, export, blocking)
        if export.is_class:
            for member in members(export):
                original = blocking and blocking.members.get(member.name)
                if blocking and not original:
                    yield f"{name}.{member.name} is not in {blocking.name}, so the page would not list it"
                yield from _check(f"{name}.{member.name}", member, original)
            for attribute in sorted(_assigned_attributes(export) - export.all_members.keys()):
                yield f"{name}.{attribute} has no description: assign it in a statement of its own in `__init__`"


def _check(name: str, documented: Public | Member, blocking: Public | Member | None) -> Iterator[str]:
    if not (parsed := sections(documented)) or not isinstance(parsed[0], griffe.DocstringSectionText):
        yield f"{name} has no description"
    if not documented.is_function:
        return
    actual = parameters(documented)
    if blocking:
        # The blocking twin describes the arguments of both.
        if list(actual) != list(parameters(blocking)):
            yield f"{name} does not have the arguments of its blocking twin"
        return
    described = {
        argument.name: argument.description
        for section in parsed
        if isinstance(section, griffe.DocstringSectionParameters)
        for argument in section.value
    }
    yield from (f"{name} does not describe its argument {one}" for one in actual if not described.get(one))
    yield from (f"{name} describes an argument {one} that it does not have" for one in described if one not in actual)


def _assigned_attributes(cls: griffe.Class) -> set[str]:
    """Return the public attributes that a class assigns on `self`. griffe overlooks those in a tuple assignment."""
    return {
        node.attr
        for node in ast.walk(ast.parse(cls.source))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
        if not node.attr.startswith("_")
    }
