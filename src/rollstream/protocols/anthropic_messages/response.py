"""A model's reply as a message of Anthropic's Messages API, whole or as events."""

import json
from collections.abc import Iterator
from typing import Any

from rollstream.protocols.anthropic_messages.request import ID_PREFIX, MessagesRequest
from rollstream.protocols.blocks import BlockExchange, named_event
from rollstream.protocols.calls import Json, ModelReply, Refusal
from rollstream.rendering.formats.protocol import Part

_BLOCK_TYPES = {"reasoning": "thinking", "content": "text"}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 503: "overloaded_error"}


class MessagesExchange(BlockExchange):
    """One request to `/v1/messages` or `/v1/messages/count_tokens`."""

    def __init__(self, request: MessagesRequest, count_only: bool) -> None:
        super().__init__(request.model_call(count_only), request.stream and not count_only)
        self._model, self._id = request.model, ""

    def body(self, reply: ModelReply) -> Json:
        if self.call.count_only:
            return {"input_tokens": reply.prompt_tokens}
        texts = [_text_block(part, text, reply.id) for part, text in self.texts(reply).items()]
        return self._message(reply.id, texts + _tool_uses(reply), _usage(reply)) | self._stop(reply)

    def begin(self, reply_id: str, prompt_tokens: int) -> Iterator[bytes]:
        self._id = reply_id
        message = self._message(reply_id, [], _usage(ModelReply(id=reply_id, prompt_tokens=prompt_tokens)))
        yield _event("message_start", message=message | {"stop_reason": None, "stop_sequence": None})

    def end(self, reply: ModelReply) -> Iterator[bytes]:
        yield from self._end_texts(reply)
        for index, block in enumerate(_tool_uses(reply), len(self._sent)):
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            yield _event("content_block_start", index=index, content_block=block | {"input": {}})
            yield _event("content_block_delta", index=index, delta=delta)
            yield _event("content_block_stop", index=index)
        yield _event("message_delta", delta=self._stop(reply), usage=_usage(reply))
        yield _event("message_stop")

    def fail(self, refusal: Refusal) -> Iterator[bytes]:
        yield named_event(error_body(refusal))

    def _open(self, index: int, part: Part) -> Iterator[bytes]:
        yield _event("content_block_start", index=index, content_block=_text_block(part, "", ""))

    def _extend(self, index: int, part: Part, text: str) -> Iterator[bytes]:
        kind = _BLOCK_TYPES[part]
        yield _event("content_block_delta", index=index, delta={"type": f"{kind}_delta", kind: text})

    def _close(self, index: int, part: Part, text: str, is_cut: bool) -> Iterator[bytes]:
        if part == "reasoning":
            yield _event("content_block_delta", index=index, delta={"type": "signature_delta", "signature": self._id})
        yield _event("content_block_stop", index=index)

    def _message(self, reply_id: str, content: list[Json], usage: Json) -> Json:
        head = {"id": ID_PREFIX + reply_id, "type": "message", "role": "assistant", "model": self._model}
        return head | {"content": content, "usage": usage}

    def _stop(self, reply: ModelReply) -> Json:
        if reply.finish_reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        # A stop string of the task's is not one that the client knows.
        if not reply.calls and reply.stop_string in self.call.stop:
            return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
        return {"stop_reason": "tool_use" if reply.calls else "end_turn", "stop_sequence": None}


def error_body(refusal: Refusal) -> Json:
    """Build an error in Anthropic's form, with the gateway's own `code` beside its type."""
    kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error" if refusal.status < 500 else "api_error")
    error: Json = {"type": kind, "message": refusal.message, "code": refusal.code}
    if refusal.code == "context_length_exceeded":
        # This API has no code for a full context, so agents know one by these words.
        error["message"] = f"prompt is too long: {refusal.message}"
    elif refusal.code == "previous_response_not_found":
        # The official client then sends the whole conversation by itself.
        error["details"] = {"error_code": "thread_not_found"}
    return {"type": "error", "error": error}


def _text_block(part: Part, text: str, signature: str) -> Json:
    kind = _BLOCK_TYPES[part]
    return {"type": kind, kind: text} | ({"signature": signature} if part == "reasoning" else {})


def _tool_uses(reply: ModelReply) -> list[Json]:
    return [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments} for call in reply.calls]


def _usage(reply: ModelReply) -> Json:
    return {
        "input_tokens": reply.prompt_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": 0,
        "output_tokens": reply.sampled_tokens,
        "output_tokens_details": {"thinking_tokens": reply.reasoning_tokens},
    }


def _event(name: str, **fields: Any) -> bytes:
    return named_event({"type": name, **fields})
