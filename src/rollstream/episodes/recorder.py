"""The token recorder, which keeps the ids that the model sampled and never encodes its replies again.

Each request gives the whole conversation as messages. If those extend a recorded turn, the prompt is that turn's ids
followed by the ids of only the new messages. Otherwise a new sequence starts. So the turns form trees.
"""

import secrets
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import msgspec
import numpy as np

from rollstream.engines.protocol import Completion
from rollstream.errors import ContextFullError, PermanentError
from rollstream.rendering import tool_calls
from rollstream.rendering.tokenizer import Tokenizer, Tools
from rollstream.rendering.tool_calls import ToolCall
from rollstream.wire import Ids, Message, Sampling

_PLACEHOLDER = f"reply{secrets.token_hex(8)}"


class PolicySampler(Protocol):
    """The model that is being trained, as one sample sees it."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    def first_prompt_ids(self, messages: list[Message], tools: Tools, prefill: str) -> Ids:
        """Render and encode the prompt of a turn that has no parent, with `prefill` as the start of the reply."""

    async def sample(self, prompt: Ids, sampling: Sampling) -> Completion: ...


@dataclass(eq=False, slots=True)
class Turn:
    """One reply of the model, with the ids that led to it."""

    parent: "Turn | None"
    """The turn whose token sequence this one extends."""
    messages: list[Message]
    """The whole conversation, of which this turn's reply is the last message."""
    tools: Tools
    bridge_ids: Ids
    """The ids between the parent's reply and this one, or the whole prompt if there is no parent."""
    completion: Completion
    sampling: Sampling
    text: str
    """The reply as written, with any tool calls in it."""
    calls: Sequence[ToolCall] = ()
    overflow: bool = False
    """Whether the messages after this turn filled the context, so that no further reply fit."""

    def path(self) -> list["Turn"]:
        """Return the turns from the root to this one."""
        turns = [self]
        while parent := turns[-1].parent:
            turns.append(parent)
        return turns[::-1]

    def pieces(self) -> list[Ids]:
        """Return each turn's bridge ids and reply ids, from the start of the conversation to the end of this reply."""
        return [ids for turn in self.path() for ids in (turn.bridge_ids, turn.completion.ids)]


class Recorder:
    """Samples turns from the policy, and records each with its exact token ids."""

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
        """Sample and record the next turn.

        If the last message is an assistant message that the model did not write, the reply continues it as a prefill.
        Tool calls are parsed from the reply if there are `tools` and `read_calls` is set.
        """
        messages = [dict(message) for message in messages]
        parent, prefill = self._find_parent(messages, tools), ""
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
            completion, text = self._cut_at_stop(completion, text, stop)
        turn = Turn(parent, messages, tools, bridge_ids, completion, sampling, prefill + text)
        messages.append(_message_of(turn) if tools and read_calls else {"role": "assistant", "content": turn.text})
        self.turns.append(turn)
        return turn

    def _find_parent(self, messages: list[Message], tools: Tools) -> Turn | None:
        """Return the turn with the longest conversation that these messages start with, and the latest on a tie."""
        for turn in sorted(self.turns, key=lambda turn: len(turn.messages))[::-1] if self.turns else ():
            if len(turn.messages) <= len(messages) and turn.tools == tools and all(map(_same, turn.messages, messages)):
                return turn
        return None

    def _bridge(self, parent: Turn, messages: list[Message], prefill: str) -> Ids | None:
        """Return the ids that the template puts between the parent's reply and the next, or None if that is unknown.

        A placeholder for the parent's reply marks the position, so it does not matter how the template rewrites earlier
        turns.
        """
        tokenizer, marked = self._policy.tokenizer, list(messages)
        marked[len(parent.messages) - 1] = {"role": "assistant", "content": _PLACEHOLDER}
        try:
            _, found, text = tool_calls.render(tokenizer, marked, parent.tools).partition(_PLACEHOLDER)
        except PermanentError:
            return None
        if not found:
            return None
        last = parent.completion.ids[-1:]
        end = "" if tokenizer.decode(last) else tokenizer.decode(last, special=True)
        if not end or not text.lstrip(" ").startswith(end):
            return tokenizer.encode(text + prefill)
        # The end-of-turn token is encoded too and then dropped, since some tokenizers start a text with a space.
        return tokenizer.encode(text.lstrip(" ") + prefill)[1:]

    def _cut_at_stop(self, completion: Completion, text: str, stop: Sequence[str]) -> tuple[Completion, str]:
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
    """Return a turn's reply as an assistant message, and set `turn.calls` to the tool calls in it."""
    content, calls = tool_calls.parse(turn.text, turn.tools)
    if not calls:
        return {"role": "assistant", "content": content}
    # A call's id is nine letters and digits, which is what the strictest template accepts.
    turn.calls = [ToolCall(secrets.token_hex(5)[:9], name, arguments) for name, arguments in calls]
    return {"role": "assistant", "content": content, "tool_calls": [call.as_dict() for call in turn.calls]}


def _same(recorded: Message, given: Message) -> bool:
    """Return whether a given message is the recorded one. Many clients strip a reply before they send it back."""
    if recorded == given:
        return True
    content = recorded.get("content")
    return (
        recorded["role"] == "assistant"
        and isinstance(content, str)
        and recorded | {"content": content.strip()} == given
    )
