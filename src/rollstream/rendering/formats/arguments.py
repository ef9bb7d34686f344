"""Gives a call's arguments the types that its tool's schema declares."""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from rollstream.rendering.formats.cursor import MAX_DEPTH, NumberText, whole
from rollstream.rendering.tool_calls import ToolCall, Tools

_JSON_TYPES = {bool: "boolean", int: "number", float: "number", str: "string", list: "array", dict: "object"}
# Data sets often give Python's names for the types. An integer is read as any number is.
_SYNONYMS = {kind.__name__: name for kind, name in _JSON_TYPES.items()} | {"integer": "number"}


class Unquoted(str):
    """A value that the format writes with no quotes, so that only the schema tells 1 from "1"."""

    __slots__ = ()


def typed(calls: Iterable[ToolCall], tools: Tools) -> list[ToolCall]:
    """Return the calls with plain values as arguments. Raises ValueError for a value that could not be stored."""
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools or ()}
    return [
        ToolCall(
            _text(call.id), _text(call.name), _value(call.arguments, schemas.get(call.name), schemas.get(call.name))
        )
        for call in calls
    ]


def _value(value: Any, schema: Any, root: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise ValueError("the arguments are nested too deeply")
    options = _options(schema, root)
    types = {name for option in options for name in _declared_types(option)}
    if isinstance(value, Unquoted):
        value = _read_unquoted(value, types)
    if isinstance(value, NumberText) and ("string" not in types or "number" in types):
        takes_floats = any(name in ("number", "float") for option in options for name in _list(option.get("type")))
        return _number(value, takes_floats)
    if isinstance(value, list):
        items = {"anyOf": [option.get("items") for option in options]}
        return [_value(item, items, root, depth + 1) for item in value]
    if isinstance(value, dict):
        return {_text(key): _value(item, _property(options, key), root, depth + 1) for key, item in value.items()}
    return _text(value) if isinstance(value, str) else value


def _read_unquoted(text: str, types: set[str]) -> Any:
    """Return the value that a text spells, or the text itself where the schema allows only that reading."""
    for python in (False, True):
        with suppress(ValueError):
            value = whole(text, python)
            name = "null" if value is None else "number" if isinstance(value, NumberText) else _JSON_TYPES[type(value)]
            return value if "string" not in types or (name in types and name != "string") else text
    return text


def _number(text: str, takes_floats: bool) -> int | float | str:
    # MessagePack stores integers of up to 64 bits, and JSON has no infinity.
    if text.lstrip("-").isdigit():
        if len(text) <= 20 and -(2**63) <= int(text) < 2**64:
            return int(text)
        if not takes_floats:
            return _text(text)  # A float would round it. A function's `int` parameter gets the exact number.
    if not math.isfinite(number := float(text)):
        raise ValueError("a number is too large")
    return number


def _text(text: str) -> str:
    """Return a plain string. A lone surrogate raises UnicodeError, which is a ValueError."""
    return text.encode().decode()


def _options(schema: Any, root: Any, depth: int = 0) -> list[Mapping[str, Any]]:
    """Return the schemas that a value may match, with unions and references followed."""
    if not isinstance(schema, Mapping) or depth > 8:
        return []
    inner = [option for key in ("anyOf", "oneOf", "allOf") for option in _list(schema.get(key))]
    if isinstance(reference := schema.get("$ref"), str):
        target = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, Mapping) else None
        inner.append(target)
    return [schema, *(found for option in inner for found in _options(option, root, depth + 1))]


def _declared_types(schema: Mapping[str, Any]) -> set[str]:
    names = [name for name in _list(schema.get("type")) if isinstance(name, str)]
    names += [_JSON_TYPES.get(type(value), "null") for value in _list(schema.get("enum"))]
    return {_SYNONYMS.get(name, name) for name in names} | ({"null"} if schema.get("nullable") else set())


def _property(options: Iterable[Mapping[str, Any]], key: str) -> dict[str, Any]:
    """Return the schema of an object's member."""
    found = []
    for option in options:
        members = option.get("properties")
        found.append(
            members[key] if isinstance(members, Mapping) and key in members else option.get("additionalProperties")
        )
    return {"anyOf": found}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
