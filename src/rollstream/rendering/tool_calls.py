"""Parses tool calls from a model's reply, and renders tools as plain text for chat templates that lack them."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from rollstream.errors import PermanentError
from rollstream.rendering.tokenizer import Tokenizer, Tools
from rollstream.wire import Message

_MAX_DEPTH = 64
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_INSTRUCTIONS = (
    "You can use these tools:\n{}\nTo use one, write "
    '<tool_call>{{"name": "its name", "arguments": {{"a parameter": "its value"}}}}</tool_call>'
)


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call of a tool that the model made in a `Reply`."""

    id: str
    """The call's id, which the message with its result gives as `tool_call_id`."""
    name: str
    """The name of the tool, as the model wrote it."""
    arguments: dict[str, Any]
    """The arguments by name, not yet checked against the tool's parameters."""

    def as_dict(self) -> dict[str, Any]:
        """Return the call as an item of a message's `tool_calls`, in the format that chat templates take."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def parse(text: str, tools: Tools) -> tuple[str, list[tuple[str, dict[str, Any]]]]:
    """Split a reply into the text outside any calls, and each call's name and arguments.

    A call that is malformed or inside `<think>` stays text.
    """
    thought, end_of_thought, answer = text.rpartition("</think>")
    if "<think>" in answer:
        return text, []
    calls: list[tuple[str, dict[str, Any]]] = []

    def extract(match: re.Match[str]) -> str:
        found = _from_json(match[1]) or _from_tags(match[1], tools)
        calls.extend(found)
        return "" if found else match[0]

    rest = _TAGGED.sub(extract, answer)
    if not calls:
        # Untagged JSON may be the model's answer, so it is a call only if it names a tool.
        names = {tool["function"]["name"] for tool in tools or ()}
        calls, rest = [call for call in _from_json(answer) if call[0] in names], ""
    return ((thought + end_of_thought + rest).strip(), calls) if calls else (text, [])


def call_prefill(name: str | None) -> str:
    """Return the start of a call, as the prefill that forces a model to call the named tool, or any tool."""
    return "<tool_call>" + ('{"name": "' if name is None else f'{{"name": {json.dumps(name)}, "arguments":')


def loads(text: str) -> Any:
    """Parse JSON, or return None if the text is not JSON or its value could not be stored."""

    def number(digits: str) -> int | float:
        return int(digits) if len(digits) < 19 else float(digits)

    try:
        value = json.loads(text, parse_int=number)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return None
    return None if _is_deeper_than(value, _MAX_DEPTH) else value


def _is_deeper_than(value: Any, levels: int) -> bool:
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(not levels or _is_deeper_than(item, levels - 1) for item in inside)


def _from_json(text: str) -> list[tuple[str, dict[str, Any]]]:
    """Parse a JSON call or a list of them. Return no calls if any is malformed."""
    value, calls = loads(text), []
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict) or not isinstance(item.get("name"), str):
            return []
        arguments = item.get("arguments", item.get("parameters", {}))
        arguments = loads(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(arguments, dict):
            return []
        calls.append((item["name"], arguments))
    return calls


def _from_tags(text: str, tools: Tools) -> list[tuple[str, dict[str, Any]]]:
    """Parse `<function=name><parameter=key>value</parameter></function>`.

    Its values have no quotes, so only the tool's schema tells 1 from "1".
    """
    if not (match := _FUNCTION.fullmatch(text)):
        return []
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools or ()}
    properties, arguments = schemas.get(match[1], {}).get("properties", {}), {}
    for key, value in _PARAMETER.findall(match[2]):
        decoded = None if properties.get(key, {}).get("type") == "string" else loads(value)
        arguments[key] = value if decoded is None else decoded
    return [(match[1], arguments)]


def render(tokenizer: Tokenizer, messages: Sequence[Message], tools: Tools) -> str:
    """Render a conversation up to the model's next reply, with its tools even if the chat template lacks them."""
    if tools and not _template_supports_tools(tokenizer):
        messages, tools = list(_inline_tools(messages, tools)), None
    return tokenizer.render(messages, open_reply=True, tools=tools)


@lru_cache(maxsize=16)
def _template_supports_tools(tokenizer: Tokenizer) -> bool:
    name, parameters = "probe_for_tools", {"type": "object", "properties": {}}
    tool = {"type": "function", "function": {"name": name, "description": "", "parameters": parameters}}
    try:
        return name in tokenizer.render([{"role": "user", "content": "?"}], open_reply=True, tools=[tool])
    except PermanentError:
        return False


def _inline_tools(messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> Iterator[Message]:
    """Rewrite a conversation with its tools in the system message, and its calls and results as plain text."""
    instructions = _INSTRUCTIONS.format("\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
    if messages[0]["role"] == "system":
        instructions, messages = f"{messages[0]['content']}\n\n{instructions}", messages[1:]
    yield {"role": "system", "content": instructions}
    results: list[str] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            # Consecutive results become one user message, since some templates insist that the roles alternate.
            results.append(f"<tool_response>{message['content']}</tool_response>")
            if index + 1 == len(messages) or messages[index + 1]["role"] != "tool":
                yield {"role": "user", "content": "\n".join(results)}
                results = []
        else:
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls") or ()]
            text = (message.get("content") or "") + "".join(f"<tool_call>{call}</tool_call>" for call in calls)
            yield {"role": message["role"], "content": text}
