"""What the Responses and the Messages API share: a reply is a list of blocks for its thought, text and calls."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from itertools import pairwise

import msgspec

from rollstream.protocols.calls import Delta, Exchange, Json, ModelCall, ModelReply
from rollstream.rendering.formats.protocol import Part
from rollstream.wire import Message
from rollstream.wire.messages import normalize


def function_tool(name: str, description: str, parameters: Json) -> Json:
    """Build a tool's schema as chat templates take it."""
    described = {"description": description} if description else {}
    return {"type": "function", "function": {"name": name, **described, "parameters": parameters}}


def joined(pieces: Iterable[tuple[Message, bool]]) -> list[Message]:
    """Return normalized messages, in which the pieces of one reply are again the message that was recorded.

    Each piece comes with whether a text after it continues its own text, as a reply continues its prefill.
    System messages in a row become one too, since many templates take only one.
    """
    given = list(pieces)
    messages: list[Message] = []
    was_open = False
    for piece, (_, is_open) in zip(normalize([_with_line_breaks(piece) for piece, _ in given]), given, strict=True):
        last = messages[-1] if messages and messages[-1]["role"] == piece["role"] else None
        if last and last["role"] == "system" and isinstance(last["content"], str) and isinstance(piece["content"], str):
            last["content"] += "\n\n" + piece["content"]
        elif last and last["role"] == "assistant" and (was_open or not _starts_a_reply(piece, last)):
            for key, value in piece.items():
                if key != "role":
                    last[key] = last[key] + value if key in last else value
        else:
            messages.append(piece)
        was_open = is_open
    return messages


def _with_line_breaks(message: Message) -> Message:
    """Put a line break between texts in a row, or the results 1 and 2 would read as 12. A reply's texts are one."""
    if message["role"] == "assistant" or isinstance(content := message["content"], str):
        return message
    parts = content[:1]
    for before, part in pairwise(content):
        parts += ["\n", part] if "text" in before and "text" in part else [part]
    return message | {"content": parts}


def _starts_a_reply(piece: Message, before: Message) -> bool:
    return "reasoning_content" in piece or bool(piece["content"] and before["content"])


def named_event(data: Json) -> bytes:
    """Encode a server-sent event whose name is its data's `type`."""
    return b"event: %s\ndata: %s\n\n" % (data["type"].encode(), msgspec.json.encode(data))


class BlockExchange(Exchange):
    """An exchange whose reply has a block for its thought, then one for its text, and then one for each call.

    The text leaves out a prefill. A reply without calls always has a text block, so that a client which drops thoughts
    still sends the turn back.
    """

    def __init__(self, call: ModelCall, stream: bool) -> None:
        self.call, self.stream = call, stream
        self._prefill = call.messages[-1]["content"].lstrip() if call.prefill else ""
        self._received = {"reasoning": "", "content": ""}
        self._sent: dict[Part, str] = {}
        """The text of each block that has been opened. Only the last is still open."""

    def texts(self, reply: ModelReply) -> dict[Part, str]:
        """Return the text of each block of a reply that comes before its calls."""
        texts: dict[Part, str] = {"reasoning": reply.reasoning} if reply.reasoning else {}
        if (content := self._after_prefill(reply.content)) or not reply.calls:
            texts["content"] = content
        return texts

    def delta(self, delta: Delta) -> Iterator[bytes]:
        part = delta.part
        self._received[part] += delta.text
        whole = self._after_prefill(self._received[part]) if part == "content" else self._received[part]
        if text := whole[len(self._sent.get(part, "")) :]:
            yield from self._turn_to(part)
            self._sent[part] += text
            yield from self._extend(len(self._sent) - 1, part, text)

    def _end_texts(self, reply: ModelReply) -> Iterator[bytes]:
        """Close the blocks that come before the calls."""
        if not reply.calls:
            yield from self._turn_to("content")
        yield from self._close_last(is_cut=reply.finish_reason == "length" and not reply.calls)

    def _turn_to(self, part: Part) -> Iterator[bytes]:
        if part not in self._sent:
            yield from self._close_last(is_cut=False)
            self._sent[part] = ""
            yield from self._open(len(self._sent) - 1, part)

    def _close_last(self, is_cut: bool) -> Iterator[bytes]:
        if self._sent:
            part, text = list(self._sent.items())[-1]
            yield from self._close(len(self._sent) - 1, part, text, is_cut)

    def _after_prefill(self, content: str) -> str:
        if not self._prefill:
            return content
        if (text := content.lstrip()).startswith(self._prefill):
            return text.removeprefix(self._prefill)
        # A prefill that opens a thought is not in the content.
        return "" if self._prefill.startswith(text) else content

    @abstractmethod
    def _open(self, index: int, part: Part) -> Iterator[bytes]: ...

    @abstractmethod
    def _extend(self, index: int, part: Part, text: str) -> Iterator[bytes]: ...

    @abstractmethod
    def _close(self, index: int, part: Part, text: str, is_cut: bool) -> Iterator[bytes]:
        """Yield the events that end a block, given its whole text and whether the token limit ended it."""
