"""Requests and responses of OpenAI's chat completions API, for both the gateway and `ctx.openai()`."""

import json
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec

from rollstream.errors import InputError
from rollstream.rendering import tool_calls
from rollstream.rendering.tokenizer import Tools
from rollstream.wire import Message

Positive = Annotated[int, msgspec.Meta(ge=1)]
Json = dict[str, Any]


class _Function(msgspec.Struct):
    """The function that a tool call or a `tool_choice` names."""

    name: str
    arguments: str | Json = "{}"


class _MessageToolCall(msgspec.Struct):
    """A tool call in one of the request's assistant messages."""

    function: _Function
    id: str = ""


class _ContentPart(msgspec.Struct):
    """One part of a message whose content is a list."""

    type: str
    text: str = ""


class _Message(msgspec.Struct):
    """A message as the client sent it."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_ContentPart] | None = None
    tool_calls: list[_MessageToolCall] | None = None
    tool_call_id: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.content, list) and (others := {part.type for part in self.content} - {"text"}):
            raise ValueError(f"only text content is supported, not {min(others)}")


class _NamedToolChoice(msgspec.Struct):
    """A `tool_choice` that forces a call of one function."""

    function: _Function


class _Tool(msgspec.Struct):
    """A tool that the request offers to the model."""

    function: Json

    def __post_init__(self) -> None:
        if not isinstance(self.function.get("name"), str):
            raise ValueError("a tool's function has no name")


class ChatRequest(msgspec.Struct):
    """The supported fields of a chat completion request.

    Other fields are ignored. Among them are temperature, top_p and seed, since the run sets the distribution.
    """

    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    model: str = ""
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedToolChoice | None = None
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    n: int | None = None
    response_format: Json | None = None

    def __post_init__(self) -> None:
        if self.n not in (None, 1):
            raise ValueError("n must be 1: open a sample for each reply")
        if self.response_format and self.response_format.get("type") != "text":
            raise ValueError("response_format is not supported, since the logprobs would not be the model's")
        if self.tool_choice not in (None, "auto", "none") and not self.tools:
            raise ValueError("tool_choice asks for a tool, and there are no tools")


class HttpAnswer(msgspec.Struct):
    """An HTTP response with a JSON body."""

    status: int
    body: Json


def read_request(body: bytes) -> ChatRequest:
    """Parse a request's body, and raise InputError if it is malformed or asks for something unsupported."""
    try:
        return msgspec.json.decode(body, type=ChatRequest)
    except (ValueError, RecursionError) as error:
        raise InputError(f"bad chat completion request: {error}") from None


def error_response(status: int, code: str, message: str) -> HttpAnswer:
    """Build an error response in OpenAI's format."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    return HttpAnswer(status, {"error": {"message": message, "type": kind, "param": None, "code": code}})


def conversation(request: ChatRequest) -> tuple[list[Message], Tools]:
    """Return a request's messages and tools. Where it forces a tool call, the last message is that call's prefill."""
    messages, choice = [_normalize(message) for message in request.messages], request.tool_choice
    if choice == "required" or isinstance(choice, _NamedToolChoice):
        name = choice.function.name if isinstance(choice, _NamedToolChoice) else None
        messages.append({"role": "assistant", "content": tool_calls.call_prefill(name)})
    return messages, [{"type": "function", "function": tool.function} for tool in request.tools or ()] or None


def _normalize(given: _Message) -> Message:
    """Convert a message to the form in which the recorder keeps replies, so that it recognises those sent back."""
    content = "".join(part.text for part in given.content) if isinstance(given.content, list) else given.content
    message: Message = {"role": "system" if given.role == "developer" else given.role, "content": content or ""}
    if given.tool_call_id:
        message["tool_call_id"] = given.tool_call_id
    for call in given.tool_calls or ():
        arguments = call.function.arguments
        decoded = tool_calls.loads(arguments if isinstance(arguments, str) else json.dumps(arguments))
        plain = tool_calls.ToolCall(call.id, call.function.name, decoded if isinstance(decoded, dict) else {})
        message.setdefault("tool_calls", []).append(plain.as_dict())
    return message


def response(
    request: ChatRequest,
    content: str,
    calls: Sequence[tool_calls.ToolCall],
    finish_reason: str,
    total: int,
    sampled: int,
) -> Json:
    """Build the body that answers a request. The sequence has `total` tokens, of which the reply is `sampled`."""
    message: Json = {"role": "assistant", "content": content}
    if calls:
        message["content"] = message["content"] or None
        message["tool_calls"] = [
            call.as_dict() | {"function": {"name": call.name, "arguments": json.dumps(call.arguments)}}
            for call in calls
        ]
    reason = "tool_calls" if calls else finish_reason
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": 0, "message": message, "finish_reason": reason, "logprobs": None}],
        "usage": {"prompt_tokens": total - sampled, "completion_tokens": sampled, "total_tokens": total},
    }


def events(request: ChatRequest, response: Json) -> Iterator[bytes]:
    """Yield a finished response as server-sent events."""
    head = {key: response[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    (choice,) = response["choices"]
    message = choice["message"]
    deltas = [{"role": "assistant", "content": message["content"]}]
    deltas += [{"tool_calls": [{"index": index} | call]} for index, call in enumerate(message.get("tool_calls", ()))]
    for delta in deltas:
        yield event(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]})
    yield event(head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]})
    if (request.stream_options or {}).get("include_usage"):
        yield event(head | {"choices": [], "usage": response["usage"]})
    yield b"data: [DONE]\n\n"


def event(data: Json) -> bytes:
    """Encode one server-sent event."""
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


def model_list(name: str) -> Json:
    """Build the body of `/v1/models`, with one model."""
    return {"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": "rollstream"}]}
