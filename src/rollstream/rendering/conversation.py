"""What the renderer takes and gives: a conversation, and the prompt that it becomes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rollstream.errors import InputError, PermanentError
from rollstream.rendering.tool_calls import Tools
from rollstream.wire import Ids, Message
from rollstream.wire.messages import normalize


@dataclass(slots=True)
class Conversation:
    """All that a prompt is rendered from."""

    messages: list[Message]
    """Normalized messages."""
    tools: Tools = None
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    """Variables for the template, on top of the config's."""
    prefill: str = ""
    """The start of the reply, which the model is to continue."""
    force: Literal["answer", "call", "either"] | None = None
    """What the reply must start with. A thought that the template opens is then closed at once."""
    forced_tool: str | None = None


@dataclass(slots=True)
class Prompt:
    """The ids that lead up to a reply, and the part of the reply that they already hold."""

    ids: Ids
    markers: str = ""
    """What is in the reply's format and is no part of its text, such as the opening of a thought."""
    prefill: str = ""


def checked(messages: Sequence[Message], first: int = 0) -> list[Message]:
    """Return the messages from index `first` on, normalized. Raises PermanentError, since no retry mends a message."""
    if not messages:
        raise PermanentError("there are no messages to reply to: the task has no prompt")
    try:
        return normalize(messages[first:] if first else messages, first=first)
    except InputError as error:
        raise PermanentError(str(error)) from None
