"""A tool call, and the schemas of the tools that a model is offered."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Tools = Sequence[dict[str, Any]] | None
"""OpenAI-style schemas, each with its `name` and `parameters` under `function`."""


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
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": dict(self.arguments)}}
