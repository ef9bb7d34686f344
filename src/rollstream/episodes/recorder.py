"""The token recorder. What the model sampled is appended as it came and never encoded again.

Each request gives the whole conversation as messages. Where those extend a recorded turn, the prompt is that turn's
ids and then the ids of the new messages alone; otherwise a new sequence starts. So the turns form trees.
"""

import secrets
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import msgspec
import numpy as np

from rollstream.engines.models import ContextFullError
from rollstream.engines.protocol import Completion
from rollstream.errors import PermanentError
from rollstream.rendering import tool_calls
from rollstream.rendering.tokenizer import Tokenizer, Tools
from rollstream.rendering.tool_calls import ToolCall
from rollstream.wire import Ids, Message, Sampling

_STAND_IN = f"reply{secrets.token_hex(8)}"


class PolicySampler(Protocol):
    """The model that is being trained, as one sample sees it."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    def first_prompt_ids(self, messages: list[Message], tools: Tools, prefill: str) -> Ids: ...

    async def sample(self, prompt: Ids, sampling: Sampling) -> Completion: ...


@dataclass(eq=False, slots=True)
class Turn:
    parent: "Turn | None"
    messages: list[Message]
    """The whole conversation, of which this turn's reply is the last message."""
    tools: Tools
    bridge_ids: Ids
    """What the model read after the parent's reply, or without a parent its whole prompt."""
    completion: Completion
    sampling: Sampling
    text: str
    """The reply as written, with any tool calls in it."""
    calls: Sequence[ToolCall] = ()
    overflow: bool = False
    """What came after it left no room for another reply."""

    def path(self) -> list["Turn"]:
        turns = [self]
        while parent := turns[-1].parent:
            turns.append(parent)
        return turns[::-1]

    def pieces(self) -> list[Ids]:
        """The ids from the start of the conversation to the end of this reply."""
        return [ids for turn in self.path() for ids in (turn.bridge_ids, turn.completion.ids)]


class Recorder:
    def __init__(self, policy: PolicySampler) -> None:
        self._policy = policy
        self.turns: list[Turn] = []

    async def reply(
        self,
        messages: Sequence[Message],
        sampling: Sampling,
        tools: Tools = None,
        stop: Sequence[str] = (),
        read_calls: bool = True,
    ) -> Turn:
        """Sample and record the next turn. A last message of the assistant's that it did not write is continued."""
        messages = [dict(message) for message in messages]
        parent, prefill = self._extended(messages, tools), ""
        if (
            messages
            and messages[-1].get("role") == "assistant"
            and len(messages) > len(parent.messages if parent else ())
        ):
            prefill = messages.pop().get("content") or ""
        if not messages:
            raise PermanentError("there are no messages to reply to: the task has no prompt")
        bridge_ids = self._bridge(parent, messages, prefill) if parent else None
        if parent and bridge_ids is not None:
            prompt = np.concatenate([*parent.pieces(), bridge_ids])
        else:
            parent, prompt = None, self._policy.first_prompt_ids(messages, tools, prefill)
            bridge_ids = prompt
        try:
            completion = await self._policy.sample(prompt, sampling)
        except ContextFullError:
            if self.turns:
                (parent or self.turns[-1]).overflow = True
            raise
        text = self._policy.tokenizer.decode(completion.ids)
        if stop:
            completion, text = self._cut(completion, text, stop)
        turn = Turn(parent, messages, tools, bridge_ids, completion, sampling, prefill + text)
        messages.append(_message_of(turn) if tools and read_calls else {"role": "assistant", "content": turn.text})
        self.turns.append(turn)
        return turn

    def _extended(self, messages: list[Message], tools: Tools) -> Turn | None:
        """The longest recorded conversation that these messages start with; of equals, the latest."""
        for turn in sorted(self.turns, key=lambda turn: len(turn.messages))[::-1] if self.turns else ():
            if len(turn.messages) <= len(messages) and turn.tools == tools and all(map(_same, turn.messages, messages)):
                return turn
        return None

    def _bridge(self, parent: Turn, messages: list[Message], prefill: str) -> Ids | None:
        """What the template puts between the parent's reply and the next, or None if it will not say.

        A stand-in for that reply marks the place, so it does not matter how the template rewrites earlier turns.
        """
        tokenizer, marked = self._policy.tokenizer, list(messages)
        marked[len(parent.messages) - 1] = {"role": "assistant", "content": _STAND_IN}
        try:
            _, found, text = tool_calls.render(tokenizer, marked, parent.tools).partition(_STAND_IN)
        except PermanentError:
            return None
        if not found:
            return None
        last = parent.completion.ids[-1:]
        end = "" if tokenizer.decode(last) else tokenizer.decode(last, special=True)
        if not end or not text.lstrip(" ").startswith(end):
            return tokenizer.encode(text + prefill)
        # Encoded behind the end of the turn and not alone, since some tokenizers start a text with a space.
        return tokenizer.encode(text.lstrip(" ") + prefill)[1:]

    def _cut(self, completion: Completion, text: str, stop: Sequence[str]) -> tuple[Completion, str]:
        """End a reply with the token that completes a stop string, and its text before that string."""
        stop = [string for string in stop if string and string in text]
        if not stop:
            return completion, text
        ids, decode = completion.ids, self._policy.tokenizer.decode
        length = bisect_left(range(len(ids)), True, key=lambda n: any(string in decode(ids[:n]) for string in stop))
        spans = [(start, min(end, length), version) for start, end, version in completion.spans if start < length]
        cut = msgspec.structs.replace(
            completion, ids=ids[:length], logprobs=completion.logprobs[:length], finish_reason="stop", spans=spans
        )
        text = decode(cut.ids)
        return cut, text[: min(text.index(string) for string in stop if string in text)]


def _message_of(turn: Turn) -> Message:
    content, calls = tool_calls.parse(turn.text, turn.tools)
    if not calls:
        return {"role": "assistant", "content": content}
    # Nine letters and digits, which is what the strictest template takes.
    turn.calls = [ToolCall(secrets.token_hex(5)[:9], name, arguments) for name, arguments in calls]
    return {"role": "assistant", "content": content, "tool_calls": [call.as_dict() for call in turn.calls]}


def _same(recorded: Message, given: Message) -> bool:
    """Many clients strip a reply before they send it back."""
    if recorded == given:
        return True
    content = recorded.get("content")
    return (
        recorded["role"] == "assistant"
        and isinstance(content, str)
        and recorded | {"content": content.strip()} == given
    )
