"""What a reply is parsed into, and the interface of a family's format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from rollstream.rendering.tool_calls import ToolCall, Tools

Part = Literal["reasoning", "content"]


@dataclass(slots=True)
class ParsedReply:
    """A reply, split into its parts."""

    content: str
    """The text outside any thought and any well-formed call."""
    without_calls: str
    """The text outside any well-formed call, with the thought and its markers left in."""
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()
    """The well-formed calls. A call's id is empty unless the model wrote one."""
    malformed_calls: int = 0
    thought_closed: bool | None = None
    """Whether the model closed its thought, or None if there was no thought."""


class ReplyFormat(Protocol):
    """How one family lays out a reply. Its text has the special tokens in it, but not the token that ended it."""

    @property
    def name(self) -> str: ...

    @property
    def thought_markers(self) -> tuple[str, str]:
        """The text that opens a thought, and the text that closes one."""

    @property
    def answer_markers(self) -> tuple[str, str]:
        """The text between the generation prompt and a plain answer, and between the answer and the end of the turn."""

    def parse(self, text: str, tools: Tools, streamed: bool = False) -> ParsedReply:
        """Split a reply. Without `tools`, nothing in it is a call.

        The start of a `streamed` reply's answer has been sent as content, so all thought after it is content too.
        """

    def next_body(self, text: str, tools: Tools, after_thought: bool) -> tuple[Part, int] | None:
        """Return the part that an unfinished text starts with and where its body begins, or None if that is open.

        The text is the start of a reply, or under `after_thought` what follows a thought's body. It is None for a call.
        """

    def markers(self, part: Part, tools: Tools) -> list[str]:
        """Return the texts at which a part's body may end."""

    def write(self, call: ToolCall) -> str | None:
        """Return a call as the model would write it, or None if only the chat template can."""
