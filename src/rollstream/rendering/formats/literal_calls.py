"""The syntaxes that look like code: Python's calls, and Gemma's objects with bare keys."""

from typing import Any

from rollstream.rendering.formats.cursor import Cursor
from rollstream.rendering.formats.syntax import NAME, CallSyntax, to_json
from rollstream.rendering.tool_calls import ToolCall

_GEMMA_QUOTE = '<|"|>'


def _read_python(cursor: Cursor) -> ToolCall:
    name = cursor.expect(rf"({NAME})\s*\(")[1]
    return ToolCall("", name, {cursor.expect(r"([\w.-]+)\s*=")[1]: cursor.literal() for _ in cursor.items(r"\)")})


def _read_python_list(cursor: Cursor) -> list[ToolCall]:
    cursor.expect(r"\[")
    return [_read_python(cursor) for _ in cursor.items(r"\]")]


def _write_python(call: ToolCall) -> str:
    return f"{call.name}({', '.join(f'{key}={value!r}' for key, value in call.arguments.items())})"


def _read_pythonic(cursor: Cursor) -> list[ToolCall]:
    cursor.take(r"<\|python_start\|>")
    calls = _read_python_list(cursor)
    cursor.take(r"<\|python_end\|>")
    return calls


def _read_lfm2(cursor: Cursor) -> list[ToolCall]:
    calls = _read_python_list(cursor)
    cursor.expect(r"<\|tool_call_end\|>|\Z")
    return calls


def _read_olmo3(cursor: Cursor) -> list[ToolCall]:
    calls = []
    while not cursor.take(r"</function_calls>|\Z"):
        calls.append(_read_python(cursor))
    return calls


def _read_gemma4(cursor: Cursor) -> list[ToolCall]:
    name = cursor.expect(rf"call:({NAME})\s*(?=\{{)")[1]
    call = ToolCall("", name, cursor.literal(_GEMMA_QUOTE))
    cursor.expect(r"<tool_call\|>|\Z")
    return [call]


def _write_gemma_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_write_gemma_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_write_gemma_value, value))}]"
    return f"{_GEMMA_QUOTE}{value}{_GEMMA_QUOTE}" if isinstance(value, str) else to_json(value)


PYTHONIC = CallSyntax("pythonic", "", _read_pythonic, lambda call: f"[{_write_python(call)}]")
LFM2 = CallSyntax(
    "lfm2",
    r"<\|tool_call_start\|>",
    _read_lfm2,
    lambda call: f"<|tool_call_start|>[{_write_python(call)}]<|tool_call_end|>",
    signature="<|tool_call_start|>",
)
OLMO3 = CallSyntax(
    "olmo3",
    "<function_calls>",
    _read_olmo3,
    lambda call: f"<function_calls>{_write_python(call)}</function_calls>",
    signature="<function_calls>",
)
GEMMA4 = CallSyntax(
    "gemma4",
    r"<\|tool_call>",
    _read_gemma4,
    lambda call: f"<|tool_call>call:{call.name}{_write_gemma_value(call.arguments)}<tool_call|>",
    signature="<|tool_call>",
)
