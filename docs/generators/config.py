"""Generates config.md from the fields of the config's sections, and their docstrings."""

import json
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import griffe
from pydantic import BaseModel, ByteSize
from pydantic.fields import FieldInfo

from generators.markdown import NOTICE, flat, link, table
from rollstream import config
from rollstream.config import Config

INTRODUCTION = """
A config is a YAML file. Unknown keys are refused, and paths are relative to the file. Every command that takes a config
also takes overrides after it, whose values are read as YAML:

```sh
rollstream run run.yaml tasks.n=8 sampling.temperature=0.7
```
"""

_NAMES = {str: "text", int: "integer", float: "number", bool: "boolean", Path: "path", ByteSize: "size", Any: "any"}
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def config_page() -> Iterator[str]:
    yield from ("# Config reference", NOTICE, INTRODUCTION)
    keys: dict[type, str] = {Config: ""}
    queue: list[tuple[type[BaseModel], str]] = [(Config, "")]
    package = griffe.load("rollstream", search_paths=[Path(config.__file__).parents[2]], allow_inspection=False)
    for section, description in queue:
        rows, prefix = [], keys[section]
        for name, field in section.model_fields.items():
            key = f"{prefix}.{name}".lstrip(".")
            if not (meaning := field.description or _docstring(package, section, name)):
                raise SystemExit(f"the setting {key} has no docstring")
            for inner in _sections(field.annotation):
                if inner not in keys:
                    keys[inner] = key
                    queue.append((inner, meaning))
            rows.append((f"`{name}`", _type_name(field.annotation, keys) + _bounds(field), _default(field), meaning))
        yield f"## `{prefix}`\n\n{flat(description)}" if prefix else "## Top level"
        yield table(("Key", "Type", "Default", "Meaning"), rows)


def _docstring(package: Any, section: type[BaseModel], name: str) -> str | None:
    """Return a field's docstring. pydantic could collect these, but would parse the source in every process."""
    field = package.modules_collection[f"{section.__module__}.{section.__name__}"].all_members[name]
    return field.docstring and field.docstring.value


def _is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _sections(annotation: Any) -> list[type[BaseModel]]:
    return [annotation] if _is_section(annotation) else [s for part in get_args(annotation) for s in _sections(part)]


def _type_name(annotation: Any, keys: dict[type, str]) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    if _is_section(annotation):
        return link(keys[annotation])
    if origin is Annotated:
        return _type_name(parts[0], keys)
    if origin is Literal:
        return ", ".join(f"`{part}`" for part in parts)
    if origin in (Union, types.UnionType):
        return " or ".join(dict.fromkeys(_type_name(part, keys) for part in parts if part is not type(None)))
    if origin in (dict, list, tuple):
        shape, item = ("map", parts[1]) if origin is dict else ("list", parts[0])
        return shape if item is Any else f"{shape} of {_type_name(item, keys)}"
    return _NAMES.get(annotation, "text")


def _bounds(field: FieldInfo) -> str:
    limits = [(sign, getattr(rule, name, None)) for rule in field.metadata for name, sign in _BOUNDS.items()]
    return ",".join(f" {sign} {limit}" for sign, limit in limits if limit is not None)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if isinstance(value, BaseModel) or value in ([], {}, ""):
        return ""
    if isinstance(value, ByteSize):
        value = value.human_readable().replace(".0", "")
    plain = isinstance(value, str | Path)
    return f"`{value if plain else json.dumps(value, default=lambda item: item.model_dump(exclude_defaults=True))}`"
