"""The formats in which a reply is several messages, each with a header that says what it holds."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from rollstream.rendering.formats.arguments import Unquoted, typed
from rollstream.rendering.formats.cursor import Cursor
from rollstream.rendering.formats.json_calls import call_of, read_objects
from rollstream.rendering.formats.protocol import ParsedReply, Part
from rollstream.rendering.formats.xml_calls import ATEM
from rollstream.rendering.tool_calls import ToolCall, Tools

# A header starts with a marker, with a recipient or with the name of a tool, which a marker follows.
_NO_HEADER = re.compile(r"\s*+(?!to=)[\w.:/-]*+\s*+[^<]", re.ASCII)


@dataclass(frozen=True)
class ChannelFormat:
    """A `ReplyFormat` whose thought, answer and calls are separate messages. A reply starts inside the first header."""

    name: str
    signature: str
    """Text by which to recognise the family's chat template."""
    thought_markers: tuple[str, str]
    answer_markers: tuple[str, str]
    separator: str
    """The pattern between one message and the header of the next."""
    body_start: str
    """The pattern that ends a header."""
    thought_header: str
    call_header: str
    read_calls: Callable[[re.Match[str], Cursor], list[ToolCall]]
    """Reads the body of a message whose header matched `call_header`. Raises ValueError if it cannot."""
    parallel: bool = True

    def write(self, call: ToolCall) -> None:
        """Return None, since these families' templates all render calls."""

    def next_body(self, text: str, tools: Tools, after_thought: bool) -> tuple[Part, int] | None:
        body = re.search(self.body_start, text)
        head = text[: body.end()] if body else text
        before, *headers = re.split(self.separator, head)
        if len(headers) != after_thought or (after_thought and before):
            return None
        header = headers[0] if after_thought else head
        if not body:
            return ("content", len(head) - len(header)) if _NO_HEADER.match(header) else None
        if re.search(self.thought_header, header):
            return "reasoning", len(head)
        return None if tools and re.search(self.call_header, header) else ("content", len(head))

    def markers(self, part: Part, tools: Tools) -> list[str]:
        return ["<|"]

    def parse(self, text: str, tools: Tools, streamed: bool = False) -> ParsedReply:
        reply, thoughts, answers, calls = ParsedReply("", ""), list[str](), list[str](), list[ToolCall]()
        messages = re.split(self.separator, text)
        for number, message in enumerate(messages, 1):
            # A message with no header is taken for the answer, unless it is a header that was cut off.
            start = re.search(self.body_start, message)
            split = start.end() if start else len(message) if re.match(r"\s*(<\||to=)", message) else 0
            header, body = message[:split], message[split:]
            if streamed and _NO_HEADER.match(header):
                answers.append(header.partition("<|")[0])
            is_thought = re.search(self.thought_header, header)
            if is_thought and not (streamed and any(map(str.strip, answers))):
                thoughts.append(body.strip())
                reply.thought_closed = number < len(messages)
            elif tools and not is_thought and (recipient := re.search(self.call_header, header)):
                found = self._calls(recipient, body, tools) if self.parallel or number == len(messages) else []
                calls += found
                if not found:
                    reply.malformed_calls += 1
                    answers.append(body)
            else:
                answers.append(body)
        reply.content = reply.without_calls = "\n\n".join(filter(None, answers))
        reply.reasoning, reply.calls = "\n\n".join(thoughts), calls
        return reply

    def _calls(self, recipient: re.Match[str], body: str, tools: Tools) -> list[ToolCall]:
        try:
            calls = self.read_calls(recipient, cursor := Cursor(body))
            cursor.expect(r"\Z")
            return typed(calls, tools)
        except ValueError:
            return []


def _read_muse(recipient: re.Match[str], cursor: Cursor) -> list[ToolCall]:
    cursor.expect(ATEM.opening)
    return ATEM.read(cursor)


def _read_kimi_k3(recipient: re.Match[str], cursor: Cursor) -> list[ToolCall]:
    calls = []
    while head := cursor.take(r'<\|open\|>call tool="([^"]+)"(?: index="\d+")?<\|sep\|>'):
        arguments = {}
        while key := cursor.take(r'<\|open\|>argument key="([^"]+)" type="(\w+)"<\|sep\|>'):
            text = cursor.until("<|close|>argument<|sep|>")
            arguments[key[1]] = text if key[2] == "string" else Unquoted(text)
        cursor.expect(r"<\|close\|>call<\|sep\|>")
        calls.append(ToolCall("", head[1], arguments))
    return calls


HARMONY = ChannelFormat(
    "harmony",
    signature="<|channel|>final<|message|>",
    thought_markers=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    answer_markers=("<|channel|>final<|message|>", ""),
    separator=r"<\|end\|>(?:\s*<\|start\|>assistant)?",
    body_start=r"<\|message\|>",
    thought_header=r"\A(?!.*to=).*<\|channel\|>analysis",
    call_header=r"to=(?:functions\.)?([^\s<]+)",
    read_calls=lambda recipient, cursor: [call_of(recipient[1], cursor.json())],
    parallel=False,
)
MUSE = ChannelFormat(
    "muse",
    signature="<atem:function_calls>",
    thought_markers=(" to=self<|message|>", "<|eom|><|start|>assistant"),
    answer_markers=(" to=user<|message|>", ""),
    separator=r"<\|eom\|>(?:\s*<\|start\|>assistant)?",
    body_start=r"<\|message\|>",
    thought_header=r"to=self(?![^\s<])",
    call_header=r"to=(?!user(?![^\s<]))",
    read_calls=_read_muse,
)
INKLING = ChannelFormat(
    "inkling",
    signature="<|content_invoke_tool_json|>",
    thought_markers=("<|content_thinking|>", "<|end_message|><|message_model|>"),
    answer_markers=("<|content_text|>", "<|end_message|>"),
    separator=r"<\|end_message\|>(?:\s*<\|message_model\|>)?",
    body_start=r"<\|content_(?:thinking|text|invoke_tool_\w+)\|>",
    thought_header=r"<\|content_thinking\|>",
    call_header=r"<\|content_invoke_tool",
    read_calls=lambda recipient, cursor: read_objects(cursor),
)
KIMI_K3 = ChannelFormat(
    "kimi_k3",
    signature="<|end_of_msg|>",
    thought_markers=("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    answer_markers=("<|open|>response<|sep|>", "<|close|>response<|sep|><|close|>message<|sep|>"),
    separator=r"<\|close\|>(?:think|response|tools|message)<\|sep\|>",
    body_start=r"<\|open\|>(?:think|response|tools)<\|sep\|>",
    thought_header=r"<\|open\|>think",
    call_header=r"<\|open\|>tools",
    read_calls=_read_kimi_k3,
)
