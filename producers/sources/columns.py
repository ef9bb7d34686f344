"""Finds a value in a row by a column's name, which may be spelled loosely or reach into a nested one."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from rollstream.producers.sources.table import plain

Place = tuple[str, ...]
"""A column as the row spells it, then the keys within it."""


def column_of(columns: Mapping[str, Any], name: str) -> Any:
    """The value of a column, perhaps a nested one; None where it is missing or blank."""
    place = locate(tuple(columns), name)
    return reach(columns, place) if place else None


@lru_cache(maxsize=1024)
def locate(keys: tuple[Any, ...], name: str) -> Place | None:
    spelled = {plain(str(key)): key for key in keys} | {key: key for key in keys}
    for first, *rest in ([name], name.split(".")):
        if first in spelled or plain(first) in spelled:
            return (spelled[first if first in spelled else plain(first)], *rest)
    return None


def reach(columns: Mapping[Any, Any], place: Place) -> Any:
    """The value there, or None where there is none or it is blank."""
    value = columns[place[0]]
    for key in place[1:]:
        value = parsed(value)
        if isinstance(value, list) and key.isdigit():
            value = value[int(key)] if int(key) < len(value) else None
        else:
            value = value.get(key) if isinstance(value, Mapping) else None
    if isinstance(value, str):
        return value if value and not value.isspace() else None
    return None if isinstance(value, float) and value != value else value


def parsed(value: Any) -> Any:
    """A table's cell may hold JSON, or the Python literal that pandas writes for a list or a dict."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(value)
    return value
