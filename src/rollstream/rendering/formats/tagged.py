"""The format of most families: one text, in which markers set off a thought and the calls."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rollstream.errors import PermanentError, describe
from rollstream.rendering.formats.arguments import typed
from rollstream.rendering.formats.cursor import Cursor
from rollstream.rendering.formats.protocol import ParsedReply, Part
from rollstream.rendering.formats.syntax import CallSyntax
from rollstream.rendering.tool_calls import ToolCall, Tools

# Each attempt may read to the end of the reply, so a model that repeats an opening must not get one for each.
_MAX_ATTEMPTS = 32
# A tag that is named like a call and was not read as one is a malformed call, whichever family it belongs to.
_CALL_TAG = re.compile(r"[<\[][^\s<>\[\]/]{0,12} ?(?:tool.?calls?|function.?calls?|python_tag|function=)", re.I)
_STRING_LITERAL = re.compile(r"""(?<!\w)[rbf]{0,2}(["'`])(?:\\.|(?!\1).)*+\1""")
_QUOTE_CONTEXT = 200
_UNMARKED_STARTS = ("{", "[", "<|")

CallReader = Callable[[str, Sequence[dict[str, Any]]], tuple[str, Iterable[tuple[str, Mapping[str, Any]]]]]
"""A user's tool format: from an answer and the tools to the text outside calls, and each call's name and arguments."""


def is_quoted(marker: re.Match[str]) -> bool:
    """Return whether a thought's marker is between quotes on its line, as in `text.split("</think>")`."""
    text, at = marker.string, marker.start()
    first = max(0, at - _QUOTE_CONTEXT)
    literals = _STRING_LITERAL.finditer(text, max(first, text.rfind("\n", first, at)), at + _QUOTE_CONTEXT)
    return any(literal.start() < at < literal.end() for literal in literals)


class TaggedFormat:
    """A `ReplyFormat` with markers for a thought, and calls in any of `syntaxes`. The first is the family's own."""

    answer_markers = ("", "")

    def __init__(self, name: str, thought_markers: tuple[str, str], syntaxes: Sequence[CallSyntax]) -> None:
        self.name, self.thought_markers, self._syntaxes = name, thought_markers, syntaxes
        self._thoughts = re.compile("|".join(map(re.escape, thought_markers)))
        self._markers = re.compile("|".join([self._thoughts.pattern, *(s.opening for s in syntaxes if s.opening)]))

    def write(self, call: ToolCall) -> str | None:
        return self._syntaxes[0].write(call) if self._syntaxes else None

    def next_body(self, text: str, tools: Tools, after_thought: bool) -> tuple[Part, int] | None:
        opening, closing = self.thought_markers
        if after_thought and not text.startswith(closing):
            return None
        start = len(closing) if after_thought else 0
        body = text[start:].lstrip()
        if body.startswith(opening):
            return "reasoning", len(text) - len(body) + len(opening)
        # With no syntax, a user's function may find calls anywhere in the answer.
        may_be_call = tools and (not self._syntaxes or body == "<" or body.startswith(_UNMARKED_STARTS))
        return None if may_be_call or opening.startswith(body) else ("content", start)

    def markers(self, part: Part, tools: Tools) -> list[str]:
        if part == "reasoning":
            return [self.thought_markers[1]]
        openings = [re.sub(r"\\(.)", r"\1", syntax.opening) for syntax in self._syntaxes] if tools else []
        return [*self.thought_markers, *filter(None, openings)]

    def parse(self, text: str, tools: Tools, streamed: bool = False) -> ParsedReply:
        """Split a reply from left to right, so that a marker inside a thought or a well-formed call is only text."""
        opening, closing = self.thought_markers
        markers = self._markers if tools else self._thoughts
        reply, thoughts, calls = ParsedReply("", ""), list[str](), list[ToolCall]()
        start = position = 0  # The text before `start` is in the reply already.
        while match := markers.search(text, position):
            position = match.end()
            if match[0] in self.thought_markers and is_quoted(match):
                continue
            if streamed and match[0] in self.thought_markers and (reply.content + text[start : match.start()]).strip():
                if match[0] == opening:  # A call inside this thought is still not run.
                    position = end + len(closing) if (end := text.find(closing, position)) >= 0 else len(text)
            elif match[0] == closing and reply.thought_closed is None:
                # The model left out the opening marker, so all that came before was its thought.
                reply = ParsedReply("", text[:position], thought_closed=True)
                thoughts, calls, start = [text[: match.start()]], [], position
            elif match[0] == opening:
                end = text.find(closing, position)
                reply.thought_closed = end >= 0
                thoughts.append(text[position : end if end >= 0 else None])
                position = end + len(closing) if end >= 0 else len(text)
                reply.content += text[start : match.start()]
                reply.without_calls += text[start:position]
                start = position
            elif match[0] != closing:
                cursor = Cursor(text, position)
                if reply.malformed_calls < _MAX_ATTEMPTS and (found := self._read(match[0], cursor, tools)):
                    calls += found
                    reply.content += text[start : match.start()]
                    reply.without_calls += text[start : match.start()]
                    start = position = cursor.position
                else:
                    reply.malformed_calls += 1
        reply.content += text[start:]
        reply.without_calls += text[start:]
        reply.reasoning, reply.calls = "\n\n".join(thought.strip() for thought in thoughts), calls
        if tools and not calls and not reply.malformed_calls:
            answer = reply.content
            reply.content, reply.calls, reply.malformed_calls = self._read_unmarked(answer, tools)
            if reply.calls:
                reply.without_calls = reply.without_calls.removesuffix(answer) + reply.content
        return reply

    def _read(self, opening: str, cursor: Cursor, tools: Tools) -> list[ToolCall]:
        """Read the calls after an opening and move the cursor past them, or return none."""
        start = cursor.position
        for syntax in self._syntaxes:
            if re.fullmatch(syntax.opening, opening):
                with suppress(ValueError):
                    cursor.position = start
                    if calls := typed(syntax.read(cursor), tools):
                        return calls
        return []

    def _read_unmarked(self, answer: str, tools: Sequence[dict[str, Any]]) -> tuple[str, list[ToolCall], int]:
        """Return the content, calls and number of malformed calls of an answer in which no marker opened a call."""
        names = [tool["function"]["name"] for tool in tools]
        calls = self._read("", cursor := Cursor(answer), tools)
        # Unmarked JSON may be the model's answer, so it is a call only if it names a tool.
        if any(call.name in names for call in calls) and cursor.take(r"\Z"):
            return "", calls, 0
        named = "|".join(map(re.escape, names))
        attempted = _CALL_TAG.search(answer) or re.search(rf'"name":\s*"(?:{named})"|\A\s*\[(?:{named})\(', answer)
        return answer, [], int(bool(attempted))


class FunctionFormat(TaggedFormat):
    """A `ReplyFormat` whose calls are read by a function, from the answer that is left after any thought."""

    def __init__(self, name: str, thought_markers: tuple[str, str], function: CallReader) -> None:
        super().__init__(name, thought_markers, ())
        self._function = function

    def _read_unmarked(self, answer: str, tools: Sequence[dict[str, Any]]) -> tuple[str, list[ToolCall], int]:
        try:
            result = self._function(answer, tools)
        except ValueError:
            return answer, [], 1
        except Exception as error:
            raise PermanentError(f"the tool format {self.name} failed: {describe(error)}") from error
        try:
            content, found = result
            calls = [ToolCall("", name + "", dict(arguments)) for name, arguments in found]
            content += ""
        except (TypeError, ValueError):
            expected = "(content, [(name, arguments), ...])"
            raise PermanentError(f"the tool format {self.name} returned {result!r:.80}, not {expected}") from None
        try:
            return (content, typed(calls, tools), 0) if calls else (answer, [], 0)
        except ValueError:
            return answer, [], 1
