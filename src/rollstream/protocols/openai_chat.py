"""OpenAI's chat completions API, translated to and from a `ModelCall` and its reply."""

import json
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec

from rollstream.errors import InputError
from rollstream.protocols.calls import Api, Delta, Exchange, Json, ModelCall, ModelReply, Refusal
from rollstream.wire import Message
from rollstream.wire.media import Media
from rollstream.wire.messages import images_in, normalize, parts_of

Positive = Annotated[int, msgspec.Meta(ge=1)]
# DeepSeek's API and SGLang use the first name, and vLLM the second.
_REASONING_KEYS = ("reasoning_content", "reasoning")
# These fields of OpenAI's, vLLM's and SGLang's servers would change the prompt or the form of the reply.
_REFUSED_FIELDS = {
    name: remedy
    for names, remedy in {
        "functions function_call": "use `tools`",
        "chat_template": "use the config's `engine.chat_template`",
        "documents": "use `chat_template_kwargs`",
        "structured_outputs structural_tag regex ebnf": "use `response_format`",
        "guided_json guided_regex guided_choice guided_grammar": "use `response_format`",
        "stop_regex": "use `stop`",
        "mm_processor_kwargs": "use the config's `engine.processor_kwargs`",
        "audio modalities": "the model writes only text",
        "web_search_options": "offer a search among the `tools`",
        "echo truncate_prompt_tokens add_special_tokens add_generation_prompt": "leave it out",
        "include_stop_str_in_output no_stop_trim skip_special_tokens": "leave it out",
    }.items()
    for name in names.split()
}
_EMPTY: tuple[Any, ...] = (None, False, "", [], {})
_ABSENT: dict[str, tuple[Any, ...]] = {
    "function_call": (*_EMPTY, "none", "auto"),
    "modalities": (*_EMPTY, ["text"]),
    "web_search_options": (None,),  # An empty object turns the search on.
    "add_generation_prompt": (None, True),
    "skip_special_tokens": (None, True),
}
"""The values with which a refused field asks for nothing, where those are not just `_EMPTY`."""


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
    audio: Any = None
    function_call: Any = None

    def __post_init__(self) -> None:
        for name in ("audio", "function_call"):
            if getattr(self, name):
                raise ValueError(f"a message's `{name}` is not supported")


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


class _ChatRequest(msgspec.Struct):
    """The supported fields of a chat completion request.

    Other fields are ignored, but for `_REFUSED_FIELDS`. Among them are temperature, logit_bias and the other sampling
    settings, since the run sets the distribution.
    """

    messages: Annotated[list[_Message], msgspec.Meta(min_length=1)]
    model: str = ""
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedToolChoice | None = None
    parallel_tool_calls: bool | None = None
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
    verbosity: str | None = None
    thinking: Any = None
    """DeepSeek's and GLM's switch, such as `{"type": "disabled"}`."""
    reasoning: Any = None
    """OpenRouter's settings, such as `{"effort": "low"}`."""

    def __post_init__(self) -> None:
        if self.n not in (None, 1):
            raise ValueError("n must be 1: open a sample for each reply")

    def call(self) -> ModelCall:
        """Return the neutral call. Its images must be data URLs: no file is opened, and nothing is fetched."""
        thinking = {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        return ModelCall(
            messages=normalize([_message(message) for message in self.messages]),
            tools=[{"type": "function", "function": tool.function} for tool in self.tools or ()] or None,
            read_calls=self.tool_choice != "none",
            force_call=self.forced_call,
            parallel_calls=self.parallel_tool_calls is not False,
            schema=self.schema,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop or [],
            template_kwargs=thinking | (self.chat_template_kwargs or {}),
            template_hints=self.hints,
        )

    @property
    def hints(self) -> Json:
        """The template's variables for the fields that agents send to every model."""
        thinking, reasoning = (field if isinstance(field, dict) else {} for field in (self.thinking, self.reasoning))
        hints = {
            "reasoning_effort": self.reasoning_effort or reasoning.get("effort") or None,
            "verbosity": self.verbosity,
            "enable_thinking": reasoning.get("enabled"),
        }
        if thinking.get("type") in ("enabled", "disabled"):
            hints["enable_thinking"] = thinking["type"] == "enabled"
        return {name: value for name, value in hints.items() if value is not None}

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


class _ChatExchange(Exchange):
    """One chat completion."""

    def __init__(self, request: _ChatRequest) -> None:
        self.call, self.stream = request.call(), bool(request.stream)
        self._wants_usage = bool((request.stream_options or {}).get("include_usage"))
        self._head: Json = {"created": int(time.time()), "model": request.model}

    def body(self, reply: ModelReply) -> Json:
        message: Json = {"role": "assistant", "content": reply.content}
        if reply.reasoning:
            message |= dict.fromkeys(_REASONING_KEYS, reply.reasoning)
        if reply.calls:
            message |= {"content": reply.content or None, "tool_calls": _tool_calls(reply)}
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply), "logprobs": None}
        head = {"id": f"chatcmpl-{reply.id}", "object": "chat.completion"} | self._head
        return head | {"choices": [choice], "usage": _usage(reply)}

    def begin(self, reply_id: str, prompt_tokens: int) -> Iterator[bytes]:
        self._head |= {"id": f"chatcmpl-{reply_id}", "object": "chat.completion.chunk"}
        yield self._chunk({"role": "assistant", "content": ""})

    def delta(self, delta: Delta) -> Iterator[bytes]:
        yield self._chunk(dict.fromkeys(_REASONING_KEYS if delta.part == "reasoning" else ["content"], delta.text))

    def end(self, reply: ModelReply) -> Iterator[bytes]:
        for index, call in enumerate(_tool_calls(reply)):
            yield self._chunk({"tool_calls": [{"index": index} | call]})
        yield self._chunk({}, _finish_reason(reply))
        if self._wants_usage:
            yield _event(self._head | {"choices": [], "usage": _usage(reply)})
        yield b"data: [DONE]\n\n"

    def fail(self, refusal: Refusal) -> Iterator[bytes]:
        yield _event(API.error(refusal))

    def _chunk(self, delta: Json, finish_reason: str | None = None) -> bytes:
        return _event(self._head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


class _ChatApi(Api):
    """The route `/v1/chat/completions`."""

    def read(self, body: bytes) -> Exchange:
        try:
            request = msgspec.json.decode(body, type=_ChatRequest)
            _check_fields(msgspec.json.decode(body, type=dict[str, msgspec.Raw]), request)
            return _ChatExchange(request)
        except (ValueError, RecursionError) as error:
            raise InputError(f"bad chat completion request: {error}") from None

    def error(self, refusal: Refusal) -> Json:
        kind = "invalid_request_error" if refusal.status < 500 else "server_error"
        return {"error": {"message": refusal.message, "type": kind, "param": None, "code": refusal.code}}


API: Api = _ChatApi()


def _check_fields(fields: dict[str, msgspec.Raw], request: _ChatRequest) -> None:
    """Raise ValueError for the first field that asks for something which cannot be honoured."""
    for name in filter(_REFUSED_FIELDS.__contains__, fields):
        value = msgspec.json.decode(fields[name])
        if name == "add_generation_prompt" and request.messages[-1].role == "assistant" and not value:
            continue  # This is how vLLM's clients ask for a prefill, which such a message is anyway.
        if value not in _ABSENT.get(name, _EMPTY):
            raise ValueError(f"`{name}` is not supported: {_REFUSED_FIELDS[name]}")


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


def _tool_calls(reply: ModelReply) -> list[Json]:
    return [
        call.as_dict() | {"function": {"name": call.name, "arguments": json.dumps(call.arguments)}}
        for call in reply.calls
    ]


def _finish_reason(reply: ModelReply) -> str:
    return "tool_calls" if reply.calls else reply.finish_reason


def _usage(reply: ModelReply) -> Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.sampled_tokens,
        "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
        "completion_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
    }


def _event(data: Json) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"
