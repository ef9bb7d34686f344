"""Reads YAML as people type and paste it, and writes YAML that it reads back unchanged."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from rollstream.errors import InputError
from rollstream.util.text import EncodingError, read_lines


class _Loader(yaml.SafeLoader):
    """A loader without YAML's traps: a key given twice is refused, `1e-3` is a number, `010` and dates stay text."""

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


class _Dumper(yaml.SafeDumper):
    """A dumper that quotes the text that `_Loader` would take for a number."""


_EXPONENT = ("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_implicit_resolver(*_EXPONENT)
_Dumper.add_implicit_resolver(*_EXPONENT)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        text = "".join(read_lines(file, file.peek(), str(path)))
    # Text that was copied from a web page brings a code fence, and no-break spaces where YAML needs plain ones.
    text = re.sub(r"(?m)^```\w*(?=\r?$)", "", text)
    return re.sub(r"(?m)^[ \xa0-]*(?:[\w.]+[ \xa0]*:[ \xa0]*)?", lambda match: match[0].replace("\xa0", " "), text)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        raw = yaml.load(_read_text(path), _Loader)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; `rollstream init` writes a starter config") from None
    except EncodingError as error:
        raise InputError(f"{path}, line {error.line}: {error}: save it as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = "YAML is indented with spaces, not tabs" if "'\\t'" in str(error.problem) else error.problem
        raise InputError(f"{path}{line}: {problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: not YAML: {' '.join(str(error).split())}") from None
    if not isinstance(raw, dict):
        raise InputError(f"{path}: a config is a YAML map of keys to values")
    return raw


def as_yaml(settings: dict[str, Any]) -> str:
    return yaml.dump(settings, Dumper=_Dumper, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)


def read_value(text: str) -> Any:
    """Parse the value of an override as YAML, or return it as it is where it is not YAML."""
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, ValueError):
        return text
