"""Loads a config from a YAML file or a mapping, and applies key=value overrides."""

import copy
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from rollstream.config.invocation import Invocation
from rollstream.config.root import Config
from rollstream.config.section import Section, explain
from rollstream.config.yaml_text import read_value, read_yaml
from rollstream.errors import InputError

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]
S = TypeVar("S", bound=Section)


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    """Load and validate a config, with `overrides` such as `tasks.n=8` applied.

    Paths are relative to the config file, or to the current folder if the source is a mapping.
    """
    overrides = list(overrides)
    invocation = Invocation(overrides=overrides)
    if isinstance(source, Config):
        origin, base, raw = "config", source.base, source.model_dump()
    elif isinstance(source, Mapping):
        origin, base, raw = "config", Path.cwd(), copy.deepcopy(dict(source))
    else:
        path = Path(source)
        invocation.path = str(path)
        origin, base, raw = str(path), path.resolve().parent, read_yaml(path)
        # This variable suits containers, whose commands all need the same overrides. Those on the command line win.
        overrides = [*os.environ.get("ROLLSTREAM_OVERRIDES", "").split(), *overrides]
    config = load_section(Config, raw, overrides, origin, base)
    config._invocation = invocation
    return config


def load_section(kind: type[S], raw: dict[str, Any], overrides: Iterable[str], origin: str, base: Path) -> S:
    """Apply overrides to `raw`, and validate it as one section. `origin` names the source in error messages."""
    for override in overrides:
        _apply_override(raw, override)
    try:
        return kind.model_validate(raw, context={"base": base})
    except ValidationError as error:
        raise InputError(f"{origin}: {explain(error)}") from None


def _apply_override(raw: dict[str, Any], override: str) -> None:
    dotted, equals, text = override.partition("=")
    if not equals or not dotted:
        raise InputError(f"{override!r} is not an override: write key=value, such as tasks.n=8")
    # These two values are not parsed as YAML, which would take prose or `{placeholders}` for a map, or cut it at `#`.
    value = text if dotted.rpartition(".")[2] in ("system", "template") else read_value(text)
    *parents, last = dotted.split(".")
    node: Any = raw
    try:
        for key in parents:
            node, slot = _slot(node, key)
            if isinstance(node, dict) and node.get(slot) is None:
                node[slot] = {}
            elif slot == "tasks":
                node[slot] = _with_path_keys(node[slot])
            node = node[slot]
        node, slot = _slot(node, last)
        node[slot] = value
    except (TypeError, IndexError):
        raise InputError(f"cannot set {dotted}: no such place in the config (in a list, give an index)") from None


def _with_path_keys(tasks: Any) -> Any:
    """Return task sets with each bare path as a mapping, so that it can take other keys."""
    if isinstance(tasks, list):
        return [_with_path_keys(one) for one in tasks]
    return {"path": tasks} if isinstance(tasks, str) else tasks


def _slot(node: Any, key: str) -> tuple[Any, Any]:
    """Return the container and the key or index that `key` refers to. A list of one item needs no index."""
    if not isinstance(node, list):
        return node, key
    if key.isdigit():
        return node, int(key)
    return (node[0] if len(node) == 1 else node), key
