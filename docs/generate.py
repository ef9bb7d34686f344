"""Writes config.md and cli.md from the code. Run it with `make docs`."""

import json
import re
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer.main
from pydantic import BaseModel, ByteSize
from pydantic.fields import FieldInfo

from rollstream.cli import build_app
from rollstream.config import Config

NOTICE = "<!-- Written by `make docs` from the code. Edit the docstrings there, not this page. -->"

CONFIG_INTRODUCTION = """
A config is a YAML file. Unknown keys are refused, and paths are relative to the file. Every command that takes a config
also takes overrides after it, whose values are read as YAML:

```sh
rollstream run run.yaml tasks.n=8 sampling.temperature=0.7
```
"""

CLI_INTRODUCTION = """
`CONFIG` is a run's YAML file, and each `KEY=VALUE` overrides one of its [settings](config.md).

| Exit status | Meaning |
|---|---|
| 0 | done |
| 1 | failed |
| 2 | bad usage or input |
| 3 | done, but some tasks are dead |
"""

_NAMES = {str: "text", int: "integer", float: "number", bool: "boolean", Path: "path", ByteSize: "size", Any: "any"}
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def pages() -> dict[str, str]:
    parts = {"config.md": config_page(), "cli.md": cli_page()}
    return {name: "\n\n".join(part.strip() for part in page) + "\n" for name, page in parts.items()}


def config_page() -> Iterator[str]:
    yield from ("# Config reference", NOTICE, CONFIG_INTRODUCTION)
    homes: dict[type, str] = {Config: ""}
    queue: list[tuple[type[BaseModel], str]] = [(Config, "")]
    for section, description in queue:
        rows, prefix = [], homes[section]
        for name, field in section.model_fields.items():
            key = f"{prefix}.{name}".lstrip(".")
            if not field.description:
                raise SystemExit(f"the setting {key} has no docstring")
            for inner in _sections(field.annotation):
                if inner not in homes:
                    homes[inner] = key
                    queue.append((inner, field.description))
            rows.append(
                (f"`{name}`", _kind(field.annotation, homes) + _bounds(field), _default(field), field.description)
            )
        yield f"## `{prefix}`\n\n{_flat(description)}" if prefix else "## Top level"
        yield _table(("Key", "Type", "Default", "Meaning"), rows)


def _is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def _sections(annotation: Any) -> list[type[BaseModel]]:
    return [annotation] if _is_section(annotation) else [s for part in get_args(annotation) for s in _sections(part)]


def _kind(annotation: Any, homes: dict[type, str]) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    if _is_section(annotation):
        return _link(homes[annotation])
    if origin is Annotated:
        return _kind(parts[0], homes)
    if origin is Literal:
        return ", ".join(f"`{part}`" for part in parts)
    if origin in (Union, types.UnionType):
        return " or ".join(dict.fromkeys(_kind(part, homes) for part in parts if part is not type(None)))
    if origin in (dict, list, tuple):
        shape, item = ("map", parts[1]) if origin is dict else ("list", parts[0])
        return shape if item is Any else f"{shape} of {_kind(item, homes)}"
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


def cli_page() -> Iterator[str]:
    yield from ("# Command reference", NOTICE, CLI_INTRODUCTION)
    commands = list(_commands(typer.main.get_command(build_app()), ()))
    yield _table(("Command", "Does"), [(_link(name), _first_sentence(command.help)) for name, command in commands])
    for name, command in commands:
        shown = [parameter for parameter in command.params if not getattr(parameter, "hidden", False)]
        arguments = [_spelled(parameter) for parameter in shown if parameter.param_type_name == "argument"]
        options = ["[OPTIONS]"] if len(arguments) < len(shown) else []
        yield f"## `{name}`\n\n```\n{' '.join(['rollstream', name, *arguments, *options])}\n```\n\n{command.help}"
        rows = [
            (f"`{_spelled(parameter)}`", _option_default(parameter), parameter.help or "")
            for parameter in shown
            if parameter.metavar not in ("CONFIG", "[KEY=VALUE]...")
        ]
        if rows:
            yield _table(("Argument", "Default", "Meaning"), rows)


def _commands(group: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _commands(command, (*path, name))
        elif not command.hidden:
            yield " ".join((*path, name)), command


def _spelled(parameter: Any) -> str:
    word = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "option":
        names = ", ".join([*parameter.opts, *parameter.secondary_opts])
        return names if parameter.is_flag else f"{names} {word}"
    many = "..." if parameter.nargs == -1 and not word.endswith("...") else ""
    return (word if parameter.required or word.startswith("[") else f"[{word}]") + many


def _option_default(parameter: Any) -> str:
    value = parameter.default
    return "required" if parameter.required else "" if value is None or value is False else f"`{value}`"


def _first_sentence(text: str) -> str:
    return re.split(r"(?<=\.)\s", text, maxsplit=1)[0]


def _link(heading: str) -> str:
    return f"[`{heading}`](#{heading.replace('.', '').replace(' ', '-')})"


def _flat(text: str) -> str:
    return " ".join(text.split())


def _table(headings: tuple[str, ...], rows: list[Any]) -> str:
    def line(cells: Any) -> str:
        return "| " + " | ".join(_flat(cell).replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(headings), "|" + "---|" * len(headings), *map(line, rows)])


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text, "utf-8")
