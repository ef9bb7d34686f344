"""Requests and responses of OpenAI's chat completions API, for both the gateway and `ctx.openai()`."""

import asyncio
import json
import secrets
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec

from rollstream.errors import InputError
from rollstream.rendering.tool_calls import ToolCall, Tools
from rollstream.wire import Message
from rollstream.wire.media import Media
from rollstream.wire.messages import images_in, normalize, parts_of

Positive = Annotated[int, msgspec.Meta(ge=1)]
Json = dict[str, Any]
# DeepSeek's API and SGLang use the first name, and vLLM the second.
_REASONING_KEYS = ("reasoning_content", "reasoning")
# A request with one of these would get a prompt or a reply of another form than it asks for.
_REFUSED_FIELDS = {
    "functions": "`tools`",
    "chat_template": "the config's `engine.chat_template`",
    "documents": "`chat_template_kwargs`",
} | dict.fromkeys(
    ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), "`response_format`"
)


class _Function(msgspec.Struct):
    """The function that a tool call or a `tool_choice` names."""

    name: str
    arguments: str | Json = "{}"


class _MessageToolCall(msgspec.Struct):
    """A tool call in one of the request's assistant messages."""

    function: _Function
    id: str = ""


class _Message(msgspec.Struct):
    """A message as the client sent it."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Json] | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    """vLLM's newer name for `reasoning_content`."""
    tool_calls: list[_MessageToolCall] | None = None
    tool_call_id: str | None = None
    name: str | None = None
    images: list[Any] | None = None
    """Ollama's place for images, which is read so that it can be refused."""


class _NamedToolChoice(msgspec.Struct):
    """A `tool_choice` that forces a call of one function."""

    function: _Function


class _Tool(msgspec.Struct):
    """A tool that the request offers to the model."""

    function: Json

    def __post_init__(self) -> None:
        if not isinstance(self.function.get("name"), str):
            raise ValueError("a tool's function has no name")


class _ResponseFormat(msgspec.Struct):
    """The form that a reply must have."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json = {}

    def __post_init__(self) -> None:
        if self.type == "json_schema" and not isinstance(self.json_schema.get("schema"), dict):
            raise ValueError("response_format has no `json_schema.schema`")


class ChatRequest(msgspec.Struct, dict=True):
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
    response_format: _ResponseFormat | None = None
    chat_template_kwargs: Json | None = None
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None

    def __post_init__(self) -> None:
        if self.n not in (None, 1):
            raise ValueError("n must be 1: open a sample for each reply")
        if self.tool_choice not in (None, "auto", "none") and not self.tools:
            raise ValueError("tool_choice asks for a tool, and there are no tools")
        if isinstance(name := self.forced_call, str) and all(name != t.function["name"] for t in self.tools or ()):
            raise ValueError(f"tool_choice names {name!r}, which is not among the tools")
        if self.schema and self.tools and self.tool_choice != "none":
            raise ValueError("response_format would leave the model no way to call the tools: set tool_choice to none")

    @cached_property
    def conversation(self) -> tuple[list[Message], Tools]:
        """The request's messages and tools. Its images must be data URLs: no file is opened, and nothing fetched."""
        tools = [{"type": "function", "function": tool.function} for tool in self.tools or ()]
        return normalize([_message(message) for message in self.messages]), tools or None

    @property
    def forced_call(self) -> bool | str:
        """The name of the tool that the reply must call, or else whether it must call any."""
        choice = self.tool_choice
        return choice.function.name if isinstance(choice, _NamedToolChoice) else choice == "required"

    @property
    def schema(self) -> Json | None:
        """The JSON schema that the reply must match, if any."""
        form = self.response_format
        if not form or form.type == "text":
            return None
        return form.json_schema.get("schema") or {"type": "object"}


class HttpAnswer(msgspec.Struct):
    """An HTTP response with a JSON body."""

    status: int
    body: Json


async def read_request(body: bytes) -> ChatRequest:
    """Parse a request's body, and raise InputError if it is malformed or asks for something unsupported."""
    try:
        request = msgspec.json.decode(body, type=ChatRequest)
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        for name, instead in _REFUSED_FIELDS.items():
            if name in fields and msgspec.json.decode(fields[name]):
                raise ValueError(f"`{name}` is not supported: use {instead}")
        # Only parts can hold an image, which has to be decoded to be checked.
        if any(isinstance(message.content, list) for message in request.messages):
            await asyncio.to_thread(lambda: request.conversation)
        _ = request.conversation
        return request
    except (ValueError, RecursionError) as error:
        raise InputError(f"bad chat completion request: {error}") from None


def error_response(status: int, code: str, message: str) -> HttpAnswer:
    """Build an error response in OpenAI's format."""
    kind = "invalid_request_error" if status < 500 else "server_error"
    return HttpAnswer(status, {"error": {"message": message, "type": kind, "param": None, "code": code}})


def _message(given: _Message) -> Message:
    """Return a message with only the fields that are rendered, so that a reply which is sent back is recognised."""
    message: Message = {"role": "system" if given.role == "developer" else given.role, "content": given.content}
    if isinstance(reasoning := given.reasoning_content or given.reasoning, str) and reasoning:
        message["reasoning_content"] = reasoning
    if given.tool_call_id:
        message["tool_call_id"] = given.tool_call_id
    if given.name and given.role != "assistant":
        message["name"] = given.name
    if given.images:
        message["images"] = given.images
    if given.tool_calls:
        message["tool_calls"] = msgspec.to_builtins(given.tool_calls)
    return message


def with_image_urls(messages: Sequence[Message]) -> list[Message]:
    """Return a task's messages with each image as the part that a client sends."""

    def part(media: Media) -> Json:
        return {"type": "image_url", "image_url": {"url": media.data_url}}

    return [m | {"content": parts_of(m["content"], part)} if images_in([m]) else m for m in messages]


def response(
    request: ChatRequest,
    content: str,
    reasoning: str,
    calls: Sequence[ToolCall],
    finish_reason: str,
    total: int,
    sampled: int,
) -> Json:
    """Build the body that answers a request. The sequence has `total` tokens, of which the reply is `sampled`."""
    message: Json = {"role": "assistant", "content": content}
    if reasoning:
        message |= dict.fromkeys(_REASONING_KEYS, reasoning)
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
    deltas = [{key: value for key, value in message.items() if key != "tool_calls"}]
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
