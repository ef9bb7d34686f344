"""The syntaxes that put each argument in a tag of its own, mostly with no quotes around a string."""

import re
from typing import Any

from rollstream.rendering.formats.arguments import Unquoted
from rollstream.rendering.formats.cursor import Cursor
from rollstream.rendering.formats.syntax import NAME, CallSyntax, to_json
from rollstream.rendering.tool_calls import ToolCall

_DSML = "\uff5cDSML\uff5c"


def _unquoted(value: Any) -> str:
    return value if isinstance(value, str) else to_json(value)


def _function_syntax(name: str, block: str, signature: str) -> CallSyntax:
    """Return the syntax `<function=add><parameter=a>2</parameter></function>`, inside the tag `block`."""

    def read(cursor: Cursor) -> list[ToolCall]:
        calls = []
        while head := cursor.take(r"<function=([^>\n]+)>"):
            arguments = {}
            while key := cursor.take(r"<parameter=([^>\n]+)>\n?"):
                arguments[key[1]] = Unquoted(cursor.until("</parameter>").removesuffix("\n"))
            cursor.expect("</function>")
            calls.append(ToolCall("", head[1], arguments))
        cursor.expect(rf"</{block}>|\Z")
        return calls

    def write(call: ToolCall) -> str:
        body = "".join(
            f"<parameter={key}>\n{_unquoted(value)}\n</parameter>\n" for key, value in call.arguments.items()
        )
        return f"<{block}>\n<function={call.name}>\n{body}</function>\n</{block}>"

    return CallSyntax(name, f"<{block}>", read, write, signature)


def _invoke_syntax(name: str, block: str, prefix: str, signature: str) -> CallSyntax:
    """Return the syntax `<invoke name="add"><parameter name="a">2</parameter></invoke>`, inside the tag `block`.

    `prefix` comes before the names of the inner tags. DeepSeek's parameters say whether their value is a string.
    """
    inner = re.escape(prefix)

    def read(cursor: Cursor) -> list[ToolCall]:
        calls = []
        while head := cursor.take(rf'<{inner}invoke name="([^"\n]+)"\s*>'):
            arguments = {}
            while key := cursor.take(rf'<{inner}parameter name="([^"\n]+)"(?: string="(true|false)")?\s*>'):
                text = cursor.until(f"</{prefix}parameter>")
                arguments[key[1]] = text if key[2] == "true" else Unquoted(text)
            cursor.expect(f"</{inner}invoke>")
            calls.append(ToolCall("", head[1], arguments))
        cursor.expect(rf"</{re.escape(block)}>|\Z")
        return calls

    def parameter(key: str, value: Any) -> str:
        kind = f' string="{to_json(isinstance(value, str))}"' if _DSML in prefix else ""
        return f'<{prefix}parameter name="{key}"{kind}>{_unquoted(value)}</{prefix}parameter>\n'

    def write(call: ToolCall) -> str:
        body = "".join(map(parameter, call.arguments, call.arguments.values()))
        return f'<{block}>\n<{prefix}invoke name="{call.name}">\n{body}</{prefix}invoke>\n</{block}>'

    return CallSyntax(name, f"<{re.escape(block)}>", read, write, signature)


def _read_glm(cursor: Cursor) -> list[ToolCall]:
    name, arguments = cursor.expect(NAME)[0], {}
    while cursor.take("<arg_key>"):
        key = cursor.expect(r"([^<]+)</arg_key>\s*<arg_value>")[1]
        arguments[key.strip()] = Unquoted(cursor.until("</arg_value>"))
    # Nothing else marks the last argument, so a call that was cut off must not be read without its closing tag.
    cursor.expect("</tool_call>")
    return [ToolCall("", name, arguments)]


def _write_glm(call: ToolCall) -> str:
    pairs = (
        f"<arg_key>{key}</arg_key><arg_value>{_unquoted(value)}</arg_value>" for key, value in call.arguments.items()
    )
    return f"<tool_call>{call.name}{''.join(pairs)}</tool_call>"


QWEN3_CODER = _function_syntax("qwen3_coder", "tool_call", signature="<function=")
SEED_OSS = _function_syntax("seed_oss", "seed:tool_call", signature="<seed:tool_call>")
GLM = CallSyntax("glm45", "<tool_call>", _read_glm, _write_glm, signature="<arg_key>")
MINIMAX = _invoke_syntax("minimax_m2", "minimax:tool_call", "", signature="<minimax:tool_call>")
DEEPSEEK_V32 = _invoke_syntax("deepseek_v32", f"{_DSML}function_calls", _DSML, signature="")
DEEPSEEK_V4 = _invoke_syntax("deepseek_v4", f"{_DSML}tool_calls", _DSML, signature="")
DEEPSEEK_V41 = _invoke_syntax("deepseek_v41", f"{_DSML} calls", f"{_DSML} ", signature="")
ATEM = _invoke_syntax("atem", "atem:function_calls", "atem:", signature="")
