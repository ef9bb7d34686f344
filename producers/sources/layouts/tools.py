"""Reads a row's `tools` column as OpenAI-style function schemas."""

import re
from collections.abc import Mapping
from typing import Any

from rollstream.producers.sources.columns import parse_cell, without_nulls

_PARAMETERS = ("parameters", "input_schema", "inputSchema")


def parse_tools(value: Any, *, columnar: bool) -> list[dict[str, Any]]:
    """Return the schemas in a column, or none if it holds something else, such as the tools' names.

    Rows that are, or once were, in a columnar file have each other's keys as nulls. Those are dropped. Only in a file
    that is not `columnar` can a null default be told from them.
    """
    if isinstance(parsed := parse_cell(_stripped(value)), str) and re.match(r"(\[\s*)?\{", parsed):
        raise ValueError("the tools look like a list of schemas, but are not valid JSON")
    tools = []
    for item in parsed if isinstance(parsed, list) else [parsed]:
        is_padded = columnar and not isinstance(value, str) and not isinstance(item, str)
        tools.append(without_nulls(parse_cell(item), keep=() if is_padded else ("default", "const")))
    if not any(isinstance(tool, Mapping) and _is_schema(tool) for tool in tools):
        return []
    return [_normalize(tool, index) for index, tool in enumerate(tools, 1)]


def _stripped(value: Any) -> Any:
    return value.strip() if isinstance(value, str) else value


def _is_schema(tool: Mapping[str, Any]) -> bool:
    is_bare = "name" in tool and any(key in tool for key in ("description", *_PARAMETERS))
    return is_bare or tool.get("type") == "function" or isinstance(tool.get("function"), Mapping)


def _normalize(tool: Any, index: int) -> dict[str, Any]:
    given = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(given, Mapping) or not isinstance(given.get("name"), str) or not given["name"]:
        raise ValueError(f"tool {index} is not a function's schema with a `name`: {tool!r:.60}")
    function = {"parameters" if key in _PARAMETERS else key: value for key, value in given.items() if key != "type"}
    if "parameters" in function:
        function["parameters"] = parse_cell(function["parameters"])
        if not isinstance(function["parameters"], Mapping):
            raise ValueError(f"the parameters of the tool {given['name']!r:.40} are not a JSON schema")
    return {"type": "function", "function": function}
