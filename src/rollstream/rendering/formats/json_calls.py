"""The syntaxes whose arguments are JSON."""

import re
from functools import partial
from typing import Any

from rollstream.rendering.formats.cursor import Cursor, whole
from rollstream.rendering.formats.syntax import NAME, CallSyntax, to_json
from rollstream.rendering.tool_calls import ToolCall

_ARGUMENT_KEYS = ("arguments", "parameters", "args")


def _deepseek(name: str) -> str:
    """Return one of DeepSeek's markers, whose bars and spaces are not ASCII."""
    return "<\uff5c" + name.replace(" ", "\u2581") + "\uff5c>"


_BEGIN, _END = _deepseek("tool calls begin"), _deepseek("tool calls end")
_CALL_BEGIN, _CALL_END, _SEPARATOR = _deepseek("tool call begin"), _deepseek("tool call end"), _deepseek("tool sep")


def call_of(name: str, arguments: Any, call_id: str = "") -> ToolCall:
    """Return a call whose arguments are a JSON object, or a string that holds one."""
    arguments = whole(arguments) if isinstance(arguments, str) else arguments
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are not an object")
    return ToolCall(call_id, name, arguments)


def read_objects(cursor: Cursor, keep_ids: bool = False) -> list[ToolCall]:
    """Read an object with a call's name and arguments, or a list of such objects."""
    value, calls = cursor.json(), []
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict) or type(item.get("name")) is not str:
            raise ValueError("a call has no name")
        arguments = next((item[key] for key in _ARGUMENT_KEYS if key in item), None)
        if arguments is None and item.keys() - {"name", "id", "type", *_ARGUMENT_KEYS}:
            raise ValueError("the arguments are not under `arguments`")
        call_id = _mistral_id(item.get("id")) if keep_ids else ""
        calls.append(call_of(item["name"], {} if arguments is None else arguments, call_id))
    return calls


def _read_hermes(cursor: Cursor) -> list[ToolCall]:
    calls = read_objects(cursor)
    cursor.expect(r"</tool_call>|\Z")
    return calls


def _read_llama3(cursor: Cursor) -> list[ToolCall]:
    cursor.take(r"<\|python_tag\|>")
    calls = read_objects(cursor)
    while cursor.take(r";?\s*(?=\{)"):
        calls += read_objects(cursor)
    return calls


def _read_mistral(cursor: Cursor) -> list[ToolCall]:
    if head := cursor.take(rf"({NAME})\s*(?:\[CALL_ID\]\s*(\w*)\s*)?\[ARGS\]"):
        return [call_of(head[1], cursor.json(), _mistral_id(head[2]))]
    return read_objects(cursor, keep_ids=True)


def _mistral_id(written: Any) -> str:
    """Return the id that the model wrote, which its result must repeat, unless Mistral's templates would refuse it."""
    return written if isinstance(written, str) and re.fullmatch("[A-Za-z0-9]{9}", written) else ""


def _read_deepseek(cursor: Cursor, before: str, after: str) -> list[ToolCall]:
    """Read calls whose arguments come between the patterns `before`, which captures the name, and `after`."""
    calls = []
    while cursor.take(_CALL_BEGIN):
        calls.append(call_of(cursor.expect(before)[1], cursor.json()))
        cursor.expect(rf"{after}\s*{_CALL_END}")
    cursor.expect(rf"{_END}|\Z")
    return calls


def _write_deepseek_v3(call: ToolCall) -> str:
    body = f"function{_SEPARATOR}{call.name}\n```json\n{to_json(call.arguments)}\n```"
    return f"{_BEGIN}{_CALL_BEGIN}{body}{_CALL_END}{_END}"


def _write_deepseek_v31(call: ToolCall) -> str:
    return f"{_BEGIN}{_CALL_BEGIN}{call.name}{_SEPARATOR}{to_json(call.arguments)}{_CALL_END}{_END}"


def kimi_id(name: str, index: int) -> str:
    """Return the id of a call to Kimi's models, which write no name but the one in it."""
    return f"functions.{name}:{index}"


def _read_kimi(cursor: Cursor) -> list[ToolCall]:
    calls = []
    while cursor.take(r"<\|tool_call_begin\|>"):
        head = cursor.expect(r"((?:functions\.)?([\w./-]+):\d+)\s*<\|tool_call_argument_begin\|>")
        calls.append(call_of(head[2], cursor.json(), head[1]))
        cursor.expect(r"<\|tool_call_end\|>")
    cursor.expect(r"<\|tool_calls_section_end\|>|\Z")
    return calls


def _write_kimi(call: ToolCall) -> str:
    body = f"{kimi_id(call.name, 0)}<|tool_call_argument_begin|>{to_json(call.arguments)}"
    return f"<|tool_calls_section_begin|><|tool_call_begin|>{body}<|tool_call_end|><|tool_calls_section_end|>"


HERMES = CallSyntax(
    "hermes",
    "<tool_call>",
    _read_hermes,
    lambda call: f"<tool_call>{to_json({'name': call.name, 'arguments': call.arguments})}</tool_call>",
    signature="<tool_call>",
)
LLAMA3 = CallSyntax(
    "llama3_json", "", _read_llama3, lambda call: to_json({"name": call.name, "parameters": call.arguments})
)
MISTRAL = CallSyntax(
    "mistral",
    r"\[TOOL_CALLS\]",
    _read_mistral,
    lambda call: f"[TOOL_CALLS]{call.name}[ARGS]{to_json(call.arguments)}",
    signature="[TOOL_CALLS]",
)
DEEPSEEK_V3 = CallSyntax(
    "deepseek_v3",
    _BEGIN,
    partial(_read_deepseek, before=rf"function{_SEPARATOR}({NAME})\s*```json", after="```"),
    _write_deepseek_v3,
    signature=_BEGIN,
)
DEEPSEEK_V31 = CallSyntax(
    "deepseek_v31", _BEGIN, partial(_read_deepseek, before=rf"({NAME})\s*{_SEPARATOR}", after=""), _write_deepseek_v31
)
KIMI = CallSyntax(
    "kimi_k2", r"<\|tool_calls_section_begin\|>", _read_kimi, _write_kimi, signature="<|tool_calls_section_begin|>"
)
