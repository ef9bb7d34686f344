"""A model's reply as a response of OpenAI's Responses API, whole or as events."""

import json
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

import msgspec

from rollstream.protocols.blocks import BlockExchange, named_event
from rollstream.protocols.calls import Json, ModelReply, Refusal
from rollstream.protocols.openai_chat import API as CHAT_API
from rollstream.protocols.openai_responses.request import ID_PREFIX, ResponsesRequest
from rollstream.rendering.formats.protocol import Part

_TEXT_TYPES = {"reasoning": "reasoning_text", "content": "output_text"}
_ITEM_PREFIXES = {"reasoning": "rs_", "content": "msg_"}


class ResponsesExchange(BlockExchange):
    """One request to `/v1/responses`."""

    def __init__(self, request: ResponsesRequest) -> None:
        super().__init__(request.model_call(), request.stream)
        self._names: dict[str, Json] = {}
        for schema, names in request.functions():
            if self._names.setdefault(name := schema["function"]["name"], names) is not names:
                raise ValueError(f"two tools have the name {name!r}")
        self._id, self._numbers = "", count()
        self._head = {
            "object": "response",
            "created_at": int(time.time()),
            "model": request.model,
            "instructions": request.instructions,
            "previous_response_id": request.previous_response_id,
            "tools": msgspec.to_builtins(request.tools),
            "tool_choice": msgspec.to_builtins(request.tool_choice),
            "parallel_tool_calls": request.parallel_tool_calls,
            "max_output_tokens": request.max_output_tokens,
        }

    def body(self, reply: ModelReply) -> Json:
        self._id, is_cut = reply.id, reply.finish_reason == "length"
        output = [
            self._text_item(part, text, is_cut and part == "content" and not reply.calls)
            for part, text in self.texts(reply).items()
        ]
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.sampled_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
        }
        return self._response(
            "incomplete" if is_cut else "completed",
            incomplete_details={"reason": "max_output_tokens"} if is_cut else None,
            output=output + self._call_items(reply),
            usage=usage,
        )

    def begin(self, reply_id: str, prompt_tokens: int) -> Iterator[bytes]:
        self._id = reply_id
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def end(self, reply: ModelReply) -> Iterator[bytes]:
        yield from self._end_texts(reply)
        for index, item in enumerate(self._call_items(reply), len(self._sent)):
            place, empty = {"output_index": index, "item_id": item["id"]}, {"arguments": "", "status": "in_progress"}
            yield self._event("output_item.added", output_index=index, item=item | empty)
            yield self._event("function_call_arguments.delta", **place, delta=item["arguments"])
            yield self._event("function_call_arguments.done", **place, arguments=item["arguments"])
            yield self._event("output_item.done", output_index=index, item=item)
        response = self.body(reply)
        yield self._event(response["status"], response=response)

    def fail(self, refusal: Refusal) -> Iterator[bytes]:
        # The event's type has the code and message at its top, but the official client raises only for an `error` key.
        event = {"type": "error", "code": refusal.code, "message": refusal.message, "param": None}
        yield named_event(event | CHAT_API.error(refusal) | {"sequence_number": next(self._numbers)})
        if self._id:
            error = {"code": "invalid_prompt" if refusal.status < 500 else "server_error", "message": refusal.message}
            yield self._event("failed", response=self._response("failed", error=error))

    def _open(self, index: int, part: Part) -> Iterator[bytes]:
        item = self._text_item(part, "", False) | {"content": [], "status": "in_progress"}
        yield self._event("output_item.added", output_index=index, item=item)
        yield self._event("content_part.added", **self._place(index, part), part=_text_part(part, ""))

    def _extend(self, index: int, part: Part, text: str) -> Iterator[bytes]:
        yield self._text_event(index, part, "delta", delta=text)

    def _close(self, index: int, part: Part, text: str, is_cut: bool) -> Iterator[bytes]:
        yield self._text_event(index, part, "done", text=text)
        yield self._event("content_part.done", **self._place(index, part), part=_text_part(part, text))
        yield self._event("output_item.done", output_index=index, item=self._text_item(part, text, is_cut))

    def _response(self, status: str, **fields: Any) -> Json:
        empty: Json = {"output": [], "error": None, "incomplete_details": None, "usage": None}
        return {"id": ID_PREFIX + self._id, "status": status} | self._head | empty | fields

    def _text_item(self, part: Part, text: str, is_cut: bool) -> Json:
        kind = {"type": "message", "role": "assistant"} if part == "content" else {"type": "reasoning", "summary": []}
        status = "incomplete" if is_cut else "completed"
        return {"id": _ITEM_PREFIXES[part] + self._id, **kind, "status": status, "content": [_text_part(part, text)]}

    def _call_items(self, reply: ModelReply) -> list[Json]:
        return [
            {"type": "function_call", "id": f"fc_{reply.id}_{index}", "call_id": call.id, "status": "completed"}
            | self._names.get(call.name, {"name": call.name})
            | {"arguments": json.dumps(call.arguments)}
            for index, call in enumerate(reply.calls)
        ]

    def _place(self, index: int, part: Part) -> Json:
        return {"item_id": _ITEM_PREFIXES[part] + self._id, "output_index": index, "content_index": 0}

    def _text_event(self, index: int, part: Part, stage: str, **fields: Any) -> bytes:
        logprobs: Json = {"logprobs": []} if part == "content" else {}
        return self._event(f"{_TEXT_TYPES[part]}.{stage}", **self._place(index, part), **logprobs, **fields)

    def _event(self, name: str, **fields: Any) -> bytes:
        return named_event({"type": f"response.{name}", "sequence_number": next(self._numbers), **fields})


def _text_part(part: Part, text: str) -> Json:
    return {"type": _TEXT_TYPES[part], "text": text} | ({"annotations": []} if part == "content" else {})
