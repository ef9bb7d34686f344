"""Turns the result of an MCP tool into what a Python tool would have returned or raised."""

import base64
import json
from typing import Any

from rollstream.errors import PermanentError
from rollstream.wire.media import Media, image
from rollstream.wire.messages import joined_lines
from rollstream.workflows.tools import ToolError


def tool_result(tool: str, result: dict[str, Any]) -> str | list[str | Media]:
    """Return a result as text, or as a list of text and images. Raises ToolError with those if it is an error."""
    blocks = result["content"]
    parts = [_part(tool, block) for block in blocks]
    if "structuredContent" in result and not _repeats(result["structuredContent"], blocks):
        parts.append(json.dumps(result["structuredContent"], ensure_ascii=False))
    content = joined_lines(parts)
    if result.get("isError"):
        raise ToolError(content)
    return content


def _part(tool: str, block: dict[str, Any]) -> str | Media:
    if block["type"] == "text":
        return str(block["text"])
    if block["type"] != "image":
        raise PermanentError(
            f"the MCP tool {tool!r} returned content of type {block['type']!r}, and a model can be shown only text and "
            "images: leave the tool out with the server's `only`"
        )
    try:
        return image(base64.b64decode(block["data"]))
    except ValueError as error:
        raise PermanentError(f"the MCP tool {tool!r} returned an image that cannot be used: {error}") from None


def _repeats(structured: Any, blocks: list[dict[str, Any]]) -> bool:
    """Return whether the blocks say all that the structured result does, as the protocol advises servers to do."""
    # The SDKs put a result that is not an object under one key, and write each item of a list as a block.
    wrapped = list(structured.values()) if isinstance(structured, dict) and len(structured) == 1 else []
    for value in (structured, *wrapped):
        if len(blocks) == 1 and _says(blocks[0], value):
            return True
        if blocks and isinstance(value, list) and len(value) == len(blocks) and all(map(_says, blocks, value)):
            return True
    return False


def _says(block: dict[str, Any], value: Any) -> bool:
    if isinstance(value, dict) and block == {key: inner for key, inner in value.items() if inner is not None}:
        return True
    try:
        return "text" in block and bool(block["text"] == value or json.loads(block["text"]) == value)
    except ValueError:
        return False
