"""Finds a row's value by its column's name. Case and spacing may differ, and a dot selects a nested key."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from rollstream.producers.sources.table import normalize_name

ColumnPath = tuple[str, ...]
"""A column's name exactly as the row has it, followed by the nested keys within that column."""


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
