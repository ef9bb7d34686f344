"""What a chat template can render of tools, calls and results, and plain text in place of whatever it cannot."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Self

from rollstream.errors import PermanentError
from rollstream.rendering.formats.json_calls import kimi_id
from rollstream.rendering.formats.protocol import ReplyFormat
from rollstream.rendering.template import QUESTION, ChatTemplate, placeholder
from rollstream.rendering.tool_calls import ToolCall, Tools
from rollstream.wire import Message

# Some templates sort the arguments, so the one with the placeholder comes last in that order too.
_ARGUMENTS = {"count": 2, "flags": [True], "text": f"two words {placeholder('argument')}"}
_TYPES: dict[str, dict[str, Any]] = {
    "count": {"type": "integer"},
    "flags": {"type": "array", "items": {"type": "boolean"}},
    "text": {"type": "string"},
}
_PARAMETERS = {
    "type": "object",
    "properties": {name: schema | {"description": "A value."} for name, schema in _TYPES.items()},
    "required": list(_TYPES),
}
PROBE_TOOLS = [
    {"type": "function", "function": {"name": placeholder("tool"), "description": "A tool.", "parameters": _PARAMETERS}}
]
_DEFINING = _PARAMETERS | {"$defs": {"Defined": {"description": placeholder("defined")}}}
_DEFINING_TOOLS = [{"type": "function", "function": {"name": "a", "description": "A tool.", "parameters": _DEFINING}}]
PROBE_RESULT = placeholder("result")
_SYSTEM: Message = {"role": "system", "content": placeholder("system")}
_EXAMPLE = ToolCall("", "its_name", {"a_parameter": "its value"})


def new_call_id(template: ChatTemplate, name: str, index: int, digits: str) -> str:
    """Return an id for a call that has none: nine letters and digits, which is what the strictest template accepts."""
    return kimi_id(name, index) if "<|tool_call_argument_begin|>" in template.source else digits.rjust(9, "0")[:9]


def calling(*calls: ToolCall) -> Message:
    """Return an assistant message that holds only these calls."""
    return {"role": "assistant", "content": "", "tool_calls": [call.as_dict() for call in calls]}


def with_results(*calls: ToolCall) -> list[Message]:
    """Return an assistant message with these calls, and `PROBE_RESULT` as the result of each."""
    results = ({"role": "tool", "tool_call_id": call.id, "name": call.name, "content": PROBE_RESULT} for call in calls)
    return [calling(*calls), *results]


def probe_call(template: ChatTemplate, name: str = placeholder("tool"), arguments: Any = _ARGUMENTS) -> ToolCall:
    return ToolCall(new_call_id(template, name, 0, "1"), name, arguments)


def link_results(template: ChatTemplate, messages: Sequence[Message]) -> list[Message]:
    """Give each call an id, and each result the id and name of its call, by which templates label it.

    A result with no `tool_call_id` answers the first call that has no result yet.
    """
    linked, waiting, count = [], dict[str, str](), 0
    for message in messages:
        if calls := message.get("tool_calls"):
            calls = [
                {"id": new_call_id(template, call["function"]["name"], index, str(index))} | call
                for index, call in enumerate(calls, count)
            ]
            message, count = message | {"tool_calls": calls}, count + len(calls)
            waiting = {call["id"]: call["function"]["name"] for call in calls}
        elif (
            message["role"] == "tool" and (call_id := message.get("tool_call_id") or next(iter(waiting), "")) in waiting
        ):
            message = {"name": waiting.pop(call_id)} | message | {"tool_call_id": call_id}
        linked.append(message)
    return linked


@dataclass(frozen=True)
class ToolSupport:
    """What a template does with tools, as seen by rendering probes."""

    template: ChatTemplate
    lists_tools: bool
    lists_tools_beside_system: bool
    """Whether it still lists them if the conversation has a system message."""
    takes_system: bool
    renders_calls: bool
    arguments_as_text: bool
    """Whether a call's arguments must be JSON text, not a dict."""
    parallel_calls: bool
    renders_results: bool
    shows_definitions: bool
    """Whether its list of tools has the `$defs` that a parameter refers to, as one of an enum or a model does."""

    @classmethod
    def of(cls, template: ChatTemplate) -> Self:
        name, call = placeholder("tool"), probe_call(template)

        def render(*calls: ToolCall, as_text: bool) -> str:
            messages = with_results(*calls)
            return template.probe(
                [QUESTION, *(map(_arguments_to_text, messages) if as_text else messages)], PROBE_TOOLS
            )

        shown = [as_text for as_text in (False, True) if placeholder("argument") in render(call, as_text=as_text)]
        as_text = shown == [True]
        second = ToolCall(new_call_id(template, name, 1, "2"), name, {"text": placeholder("second")})
        return cls(
            template,
            lists_tools=name in template.probe([QUESTION], PROBE_TOOLS),
            lists_tools_beside_system=name in template.probe([_SYSTEM, QUESTION], PROBE_TOOLS),
            takes_system=_SYSTEM["content"] in template.probe([_SYSTEM, QUESTION]),
            renders_calls=bool(shown),
            arguments_as_text=as_text,
            parallel_calls=not shown or placeholder("second") in render(call, second, as_text=as_text),
            renders_results=PROBE_RESULT in render(call, as_text=as_text),
            shows_definitions=placeholder("defined") in template.probe([QUESTION], _DEFINING_TOOLS),
        )

    def probe_reply(self, *calls: ToolCall, tools: Tools = PROBE_TOOLS) -> str:
        """Render a reply that makes these calls, and all that follows it up to the next reply."""
        messages = with_results(*calls)
        return self.template.probe_reply(
            list(map(_arguments_to_text, messages)) if self.arguments_as_text else messages, tools
        )

    def adapt(
        self, messages: Sequence[Message], tools: Tools, layout: ReplyFormat, *, native_results: bool
    ) -> tuple[list[Message], Tools]:
        """Return the messages and tools to give the template, with what it would drop written out as text."""
        adapted = [self._adapt_calls(message, layout) if "tool_calls" in message else message for message in messages]
        if not (native_results and self.renders_results):
            adapted = list(_results_as_user_messages(adapted))
        has_system = messages[0]["role"] == "system"
        if not tools or (self.lists_tools_beside_system if has_system else self.lists_tools):
            return adapted, tools if not tools or self.shows_definitions else list(map(_with_plain_schema, tools))
        listing = "You can use these tools:\n" + "\n".join(json.dumps(t["function"], ensure_ascii=False) for t in tools)
        if example := layout.write(_EXAMPLE):
            listing += f"\nTo use one, write {example}"
        first = adapted[0]
        if has_system:
            adapted[0] = first | {"content": f"{first['content']}\n\n{listing}"}
        elif self.takes_system:
            adapted.insert(0, {"role": "system", "content": listing})
        else:
            adapted[0] = first | {"content": f"{listing}\n\n{first['content']}"}
        return adapted, None

    def _adapt_calls(self, message: Message, layout: ReplyFormat) -> Message:
        calls = message["tool_calls"]
        if len(calls) > 1 and not self.parallel_calls:
            raise PermanentError(
                f"{self.template.name} takes one tool call in a message, not {len(calls)}: give each its own message"
            )
        if self.renders_calls:
            return _arguments_to_text(message) if self.arguments_as_text else message
        written = [layout.write(ToolCall(c["id"], c["function"]["name"], c["function"]["arguments"])) for c in calls]
        if None in written:
            raise PermanentError(
                f"{self.template.name} drops the `tool_calls` of earlier messages: write them into the `content`"
            )
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": message["content"] + "".join(filter(None, written))}


def _with_plain_schema(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a tool whose schema has each definition in place of its reference, and `nullable` for an optional."""
    parameters = tool["function"].get("parameters")
    if not isinstance(parameters, dict):
        return tool
    known = parameters.get("$defs")
    definitions = {f"#/$defs/{name}": schema for name, schema in known.items()} if isinstance(known, dict) else {}

    def plain(schema: Any, inside: tuple[str, ...]) -> Any:
        if isinstance(schema, list):
            return [plain(item, inside) for item in schema]
        if not isinstance(schema, dict):
            return schema
        rest = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf")}
        match schema:
            case {"$ref": str(name)} if isinstance(definitions.get(name), dict) and name not in inside:
                return plain(definitions[name] | rest, (*inside, name))
            case {"anyOf": [dict(option), {"type": "null"}]}:
                return plain(option | rest | {"nullable": True}, inside)
        # gpt-oss's template fails on an enum whose default is not text.
        bad_default = isinstance(schema.get("enum"), list) and not isinstance(schema.get("default"), str)
        left_out = ("$defs", "default") if bad_default else ("$defs",)
        return {key: plain(value, inside) for key, value in schema.items() if key not in left_out}

    return tool | {"function": tool["function"] | {"parameters": plain(parameters, ())}}


def _arguments_to_text(message: Message) -> Message:
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def _results_as_user_messages(messages: Sequence[Message]) -> Iterator[Message]:
    """Join consecutive results into one user message, since some templates insist that the roles alternate."""
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>{message['content']}</tool_response>" for message in run)
            yield {"role": "user", "content": "\n".join(results)}
        else:
            yield from run
