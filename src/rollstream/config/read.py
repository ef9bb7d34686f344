"""Reads a config from YAML or a mapping, applies key=value overrides, and words what is wrong with it."""

import copy
import json
import os
import re
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import ValidationError

from rollstream.config.root import Config
from rollstream.config.section import Section
from rollstream.errors import InputError

ConfigSource = Config | Mapping[str, Any] | str | os.PathLike[str]
S = TypeVar("S", bound=Section)


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    """Paths are relative to the file, or to the current folder where there is no file."""
    if isinstance(source, Config):
        origin, base, raw = "config", source.base, source.model_dump()
    elif isinstance(source, Mapping):
        origin, base, raw = "config", Path.cwd(), copy.deepcopy(dict(source))
    else:
        path = Path(source)
        origin, base, raw = str(path), path.resolve().parent, _read_yaml(path)
        # For containers, whose every command needs the same few. Those on the command line win.
        overrides = [*os.environ.get("ROLLSTREAM_OVERRIDES", "").split(), *overrides]
    return load_section(Config, raw, overrides, origin, base)


def load_section(kind: type[S], raw: dict[str, Any], overrides: Iterable[str], origin: str, base: Path) -> S:
    """One section by itself. `origin` is what a message calls it."""
    for override in overrides:
        _apply(raw, override)
    try:
        return kind.model_validate(raw, context={"base": base})
    except ValidationError as error:
        raise InputError(f"{origin}: {_explain(error)}") from None


class _Loader(yaml.SafeLoader):
    """YAML without its traps: a key given twice is refused, `1e-3` is a number, and `010` or a date stays as typed."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        for index, key in enumerate(keys):
            if key.value != "<<" and any(key.value == earlier.value for earlier in keys[:index]):
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)

    def number(self, node: yaml.ScalarNode) -> Any:
        if re.match(r"[-+]?0[\d_]|.*:", node.value):
            return node.value
        return self.construct_yaml_int(node) if node.tag.endswith("int") else self.construct_yaml_float(node)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _read_text(path: Path) -> str:
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")
    # What copying from a web page brings along: a code fence, and no-break spaces where YAML needs plain ones.
    text = re.sub(r"(?m)^```\w*(?=\r?$)", "", text)
    return re.sub(r"(?m)^[ \xa0-]*(?:[\w.]+[ \xa0]*:[ \xa0]*)?", lambda match: match[0].replace("\xa0", " "), text)


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        raw = yaml.load(_read_text(path), _Loader)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; `rollstream init` writes a starter config") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "YAML is indented with spaces, not tabs" if "'\\t'" in str(error.problem) else error.problem
        raise InputError(f"{path}{line}: {problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(raw, dict):
        raise InputError(f"{path}: a config is a YAML map of keys to values")
    return raw


def _apply(raw: dict[str, Any], override: str) -> None:
    dotted, equals, text = override.partition("=")
    if not equals or not dotted:
        raise InputError(f"{override!r} is not an override: write key=value, such as tasks.n=8")
    try:
        # Prose and `{placeholders}` would be taken for maps, or cut at a `#`.
        value = text if dotted.rpartition(".")[2] in ("system", "template") else yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError):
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
