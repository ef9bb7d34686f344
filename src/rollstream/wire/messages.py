"""The one message type of task files, chats and the gateway, and the check that brings a message into it.

A message is a dict in the format of OpenAI and of chat templates:

- `role`.
- `content`: text, or a list of parts such as `{"type": "text", "text": "2+2?"}`.
- For an assistant, `reasoning_content` and `tool_calls`. A call's `arguments` are a dict, or JSON text of one.
- For a tool's result, `tool_call_id`.

Any other key is passed on to the chat template.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rollstream.errors import InputError
from rollstream.wire.task import Message

_TEXT_PARTS = ("text", "input_text", "output_text")


def normalize(messages: Sequence[Message]) -> list[Message]:
    """Return copies of the messages in which every content is text and every call's arguments are a dict.

    Raises InputError for a message that no chat template could be trusted to render, such as one with an image.
    """
    normal = []
    for number, message in enumerate(messages, 1):
        try:
            normal.append(_normalize(message))
        except ValueError as error:
            raise InputError(f"message {number} {error}") from None
    return normal


def _normalize(message: Message) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError("has no `role`")
    normal = dict(message)
    if type(content := normal.get("content")) is not str:
        normal["content"] = _text(content)
    if calls := normal.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise ValueError(f"has `tool_calls` that are not a list: {calls!r:.80}")
        normal["tool_calls"] = [_call(call) for call in calls]
    return normal


def _text(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list | tuple):
        raise ValueError(f"has content that is neither text nor a list of parts: {content!r:.80}")
    return "".join(map(_text_of_part, content))


def _text_of_part(part: object) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise ValueError(f"has a content part that is neither text nor an object: {part!r:.80}")
    # A part with no `type` is known by its keys. Parquet gives every part the keys of all the others, with nulls.
    kind = part.get("type") or " and ".join(str(key) for key, value in part.items() if value is not None)
    if kind not in _TEXT_PARTS:
        raise ValueError(f"has a content part of type {kind!r:.40}, and only text content is supported")
    if not isinstance(text := part.get("text"), str):
        raise ValueError("has a text part with no `text`")
    return text


def _call(call: object) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"has a tool call with no name: {call!r:.80}")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise ValueError(
                f"calls {function['name']!r} with arguments that are not JSON: {arguments!r:.80}"
            ) from None
    if not isinstance(arguments, Mapping):
        raise ValueError(f"calls {function['name']!r} with arguments that are not an object: {arguments!r:.80}")
    normal = {"type": "function", "function": {"name": function["name"], "arguments": dict(arguments)}}
    return {"id": call["id"], **normal} if call.get("id") else normal
