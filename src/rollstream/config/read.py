"""Reads a config from YAML or a mapping, applies key=value overrides, and words what is wrong with it."""

import copy
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from rollstream.config.root import Config
from rollstream.errors import InputError

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    """Paths are relative to the file, or to the current folder where there is no file."""
    if isinstance(source, Config):
        origin, base, raw = "config", source.base, source.model_dump()
    elif isinstance(source, Mapping):
        origin, base, raw = "config", Path.cwd(), copy.deepcopy(dict(source))
    else:
        path = Path(source)
        origin, base, raw = str(path), path.resolve().parent, _read_yaml(path)
    for override in overrides:
        _apply(raw, override)
    try:
        return Config.model_validate(raw, context={"base": base})
    except ValidationError as error:
        raise InputError(f"{origin}: {_explain(error)}") from None


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        raw = yaml.safe_load(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; `rollstream init` writes a starter config") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not YAML: {error}") from None
    if not isinstance(raw, dict):
        raise InputError(f"{path}: a config is a YAML map of keys to values")
    return raw


def _apply(raw: dict[str, Any], override: str) -> None:
    dotted, equals, text = override.partition("=")
    if not equals or not dotted:
        raise InputError(f"{override!r} is not an override: write key=value, such as tasks.n=8")
    try:
        value = yaml.safe_load(text)
    except yaml.YAMLError:
        value = text
    *parents, last = dotted.split(".")
    node: Any = raw
    try:
        for key in parents:
            node, slot = _slot(node, key)
            if isinstance(node, dict) and node.get(slot) is None:
                node[slot] = {}
            elif slot == "tasks" and isinstance(node[slot], str):
                node[slot] = {"path": node[slot]}
            node = node[slot]
        node, slot = _slot(node, last)
        node[slot] = value
    except (TypeError, IndexError):
        raise InputError(f"cannot set {dotted}: no such place in the config (in a list, give an index)") from None


def _slot(node: Any, key: str) -> tuple[Any, Any]:
    """Where `key` points. A list of one, such as a lone task set, needs no index."""
    if not isinstance(node, list):
        return node, key
    if key.isdigit():
        return node, int(key)
    return (node[0] if len(node) == 1 else node), key


def _explain(error: ValidationError) -> str:
    problems = []
    for problem in error.errors():
        place = ".".join(map(str, problem["loc"]))
        message = "is missing" if problem["type"] == "missing" else problem["msg"].removeprefix("Value error, ")
        problems.append(f"{place}: {message}" if place else message)
    return "; ".join(problems)
