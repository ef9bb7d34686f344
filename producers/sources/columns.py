"""Finds a row's value by its column's name. Case and spacing may differ, and a dot selects a nested key."""

import ast
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from rollstream.producers.sources.table import normalize_name
from rollstream.wire.limits import MAX_DEPTH

ColumnPath = tuple[str, ...]
"""A column's name exactly as the row has it, followed by the nested keys within that column."""


class Cell(NamedTuple):
    """A value of a row, and where it was found."""

    path: ColumnPath
    value: Any

    @property
    def name(self) -> str:
        return ".".join(self.path)


def column_of(columns: Mapping[str, Any], name: str) -> Any:
    """Return the value of a column, which may be nested, or None if it is missing or blank."""
    path = find_column(tuple(columns), name)
    return value_at(columns, path) if path else None


@lru_cache(maxsize=1024)
def find_column(keys: tuple[Any, ...], name: str) -> ColumnPath | None:
    """Return the path that `name` refers to in a row with these keys, or None if there is no such column."""
    by_name = {normalize_name(str(key)): key for key in keys} | {key: key for key in keys}
    for first, *rest in ([name], name.split(".")):
        if first in by_name or normalize_name(first) in by_name:
            return (by_name[first if first in by_name else normalize_name(first)], *rest)
    return None


def value_at(columns: Mapping[Any, Any], path: ColumnPath) -> Any:
    """Return the value at `path`, or None if it is missing, blank or NaN."""
    value = columns[path[0]]
    for key in path[1:]:
        value = parse_cell(value)
        if isinstance(value, list) and key.isdigit():
            value = value[int(key)] if int(key) < len(value) else None
        else:
            value = value.get(key) if isinstance(value, Mapping) else None
    if isinstance(value, str):
        return value if value and not value.isspace() else None
    return None if isinstance(value, float) and value != value else value


def parse_cell(value: Any) -> Any:
    """Parse a cell of JSON, or the Python literal that pandas writes for a list or a dict. Leave any other as it is."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(value)
    return value


def parse_list(value: Any) -> Any:
    """Parse a cell as `parse_cell` does, but refuse a list without commas, whose items Python would join into one."""
    if not isinstance(value, str):
        return value
    parsed = parse_cell(text := value.strip())
    is_joined = isinstance(parsed, list) and len(parsed) == 1 and text not in (repr(parsed), as_text(parsed))
    if is_joined and re.search(r"""['"]\s++['"]""", text):
        raise ValueError(f"the list {text!r:.40} has no commas, as numpy prints it: write it as a JSON list")
    return value if isinstance(parsed, str) else parsed


def as_text(value: Any) -> str:
    """Return a value as text, with a list, a map or a truth value as JSON."""
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def without_nulls(value: Any, keep: Collection[str] = (), depth: int = MAX_DEPTH) -> Any:
    """Return a copy in which no map has a null, except under the keys in `keep`."""
    if depth and isinstance(value, list):
        return [without_nulls(item, keep, depth - 1) for item in value]
    if depth and isinstance(value, Mapping):
        return {k: without_nulls(item, keep, depth - 1) for k, item in value.items() if item is not None or k in keep}
    return value
