"""Generates cli.md from the commands, and their help texts."""

import re
from collections.abc import Iterator
from typing import Any

import typer.main

from generators.markdown import NOTICE, link, table
from rollstream.cli import build_app

INTRODUCTION = """
`CONFIG` is a run's YAML file, and each `KEY=VALUE` overrides one of its [settings](config.md).

| Exit status | Meaning |
|---|---|
| 0 | done |
| 1 | failed |
| 2 | bad usage or input |
| 3 | done but for dead tasks, or stopped since [the first tasks all died](scheduling.md#when-the-first-tasks-all-die) |
"""


def cli_page() -> Iterator[str]:
    yield from ("# Command reference", NOTICE, INTRODUCTION)
    commands = list(_commands(typer.main.get_command(build_app()), ()))
    yield table(("Command", "Does"), [(link(name), _first_sentence(command.help)) for name, command in commands])
    for name, command in commands:
        shown = [parameter for parameter in command.params if not getattr(parameter, "hidden", False)]
        arguments = [_usage(parameter) for parameter in shown if parameter.param_type_name == "argument"]
        options = ["[OPTIONS]"] if len(arguments) < len(shown) else []
        yield f"## `{name}`\n\n```\n{' '.join(['rollstream', name, *arguments, *options])}\n```\n\n{command.help}"
        rows = [
            (f"`{_usage(parameter)}`", _option_default(parameter), parameter.help or "")
            for parameter in shown
            if parameter.metavar not in ("CONFIG", "[KEY=VALUE]...")
        ]
        if rows:
            yield table(("Argument", "Default", "Meaning"), rows)


def _commands(group: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _commands(command, (*path, name))
        elif not command.hidden:
            yield " ".join((*path, name)), command


def _usage(parameter: Any) -> str:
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
