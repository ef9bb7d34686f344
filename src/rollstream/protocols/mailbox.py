"""The stored forms in which an agent's call, the pieces of its reply and its answer pass through Redis.

Calls and answers are JSON arrays that start with their version. Before that they were the bodies of a chat
completion's request and response, which are JSON objects.
"""

import json
from typing import Any, TypeVar

import msgspec

from rollstream.errors import InputError
from rollstream.protocols import openai_chat
from rollstream.protocols.calls import Delta, ModelCall, ModelReply, Refusal, ReplyStart
from rollstream.rendering.formats.protocol import Part
from rollstream.rendering.tool_calls import ToolCall
from rollstream.util import formats
from rollstream.wire.messages import with_media
from rollstream.wire.sharing.arrays import as_json

T = TypeVar("T")


class PostedCall(msgspec.Struct):
    """A call that waits for its runner."""

    call: ModelCall
    reply_id: str
    stream: bool


class _StoredDelta(msgspec.Struct, array_like=True):
    """A delta with its place in its part, since a runner that takes over a reply sends it again from the start."""

    start: ReplyStart
    part: Part
    offset: int
    text: str


def _encode(*values: object) -> bytes:
    return msgspec.json.encode([formats.GATEWAY_CALL.version, *values], enc_hook=as_json)


def _decode(data: bytes, type_: type[T]) -> T:
    version, value = msgspec.json.decode(data, type=tuple[int, msgspec.Raw])
    formats.GATEWAY_CALL.check(version, "an agent's call")
    return msgspec.json.decode(value, type=type_)


def encode_call(posted: PostedCall) -> bytes:
    """Encode a call. Raises InputError for text that is not Unicode, which JSON inside a string can spell."""
    try:
        return _encode(posted)
    except (UnicodeError, RecursionError) as error:
        raise InputError(f"bad request: {error}") from None


def has_images(data: bytes) -> bool:
    """Return whether an encoded call may have images, each of which is a data URL there."""
    return b";base64," in data


def decode_call(data: bytes, reply_id: str) -> PostedCall:
    """Decode a call, which blocks to decode any images. `reply_id` is for a call that was stored as an HTTP body."""
    if not data.startswith(b"["):
        return PostedCall(openai_chat.API.read(data).call, reply_id, stream=False)
    posted = _decode(data, PostedCall)
    if has_images(data):
        posted.call.messages = with_media(posted.call.messages)
    return posted


class _StoredAnswer(msgspec.Struct, omit_defaults=True):
    """An answer, of which one field is set."""

    reply: ModelReply | None = None
    refusal: Refusal | None = None


def encode_answer(answer: ModelReply | Refusal) -> bytes:
    return _encode(_StoredAnswer(refusal=answer) if isinstance(answer, Refusal) else _StoredAnswer(answer))


def decode_answer(data: bytes) -> ModelReply | Refusal:
    if not data.startswith(b"["):
        return _from_response(**msgspec.json.decode(data))
    stored = _decode(data, _StoredAnswer)
    answer = stored.reply or stored.refusal
    assert answer
    return answer


def _from_response(status: int, body: dict[str, Any]) -> ModelReply | Refusal:
    if status != 200:
        return Refusal(status, body["error"]["code"], body["error"]["message"])
    (choice,), usage = body["choices"], body["usage"]
    message = choice["message"]
    calls = [(call["id"], call["function"]) for call in message.get("tool_calls", ())]
    return ModelReply(
        id=body["id"].removeprefix("chatcmpl-"),
        content=message["content"] or "",
        reasoning=message.get("reasoning_content", ""),
        calls=[ToolCall(call_id, called["name"], json.loads(called["arguments"])) for call_id, called in calls],
        finish_reason="length" if choice["finish_reason"] == "length" else "stop",
        prompt_tokens=usage["prompt_tokens"],
        sampled_tokens=usage["completion_tokens"],
    )


class DeltaCodec:
    """The position in one reply's stream, for the runner that writes it or a gateway that reads it."""

    def __init__(self) -> None:
        self._start: ReplyStart | None = None
        self._lengths = {"reasoning": 0, "content": 0}

    def encode(self, piece: ReplyStart | Delta) -> bytes:
        if isinstance(piece, ReplyStart):
            self._start, piece = piece, Delta("reasoning", "")
        assert self._start
        offset = self._lengths[piece.part]
        self._lengths[piece.part] += len(piece.text)
        return _encode(_StoredDelta(self._start, piece.part, offset, piece.text))

    def decode(self, data: bytes) -> list[ReplyStart | Delta]:
        """Return what is new in a stored piece. One that follows a gap has nothing, and its text comes at the end."""
        stored = _decode(data, _StoredDelta)
        new: list[ReplyStart | Delta] = [] if self._start else [stored.start]
        self._start, known = stored.start, self._lengths[stored.part] - stored.offset
        if known >= 0 and (text := stored.text[known:]):
            self._lengths[stored.part] += len(text)
            new.append(Delta(stored.part, text))
        return new
