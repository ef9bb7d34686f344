"""The syntax of the calls that a family writes into its reply's text."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollstream.rendering.formats.cursor import Cursor
from rollstream.rendering.tool_calls import ToolCall

NAME = r"[\w.:/-]+"
"""The pattern of a tool's name."""


@dataclass(frozen=True)
class CallSyntax:
    """How calls begin, are read and are written."""

    name: str
    """The value of `engine.tool_format` that selects it."""
    opening: str
    """The text that starts a block of calls, escaped as a pattern. If it is empty, the calls are the whole answer."""
    read: Callable[[Cursor], list[ToolCall]]
    """Reads the calls that follow the opening, and the marker that closes them. Raises ValueError if it cannot."""
    write: Callable[[ToolCall], str]
    signature: str = ""
    """Text by which to recognise a chat template that mentions this syntax and renders no calls."""


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
