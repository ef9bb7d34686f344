"""A model call and its reply in no API's form, and the interface of an API that translates them."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, Literal

import msgspec

from rollstream.errors import RollstreamError
from rollstream.rendering.formats.protocol import Part
from rollstream.rendering.tool_calls import ToolCall
from rollstream.wire import Message

Json = dict[str, Any]


class ModelCall(msgspec.Struct, kw_only=True):
    """An agent's request for one turn of the model."""

    messages: list[Message]
    """The messages, as `wire.messages.normalize` returns them. With `previous`, only those after that reply."""
    sort_results: bool = True
    """Whether tool results are put in the order of their calls."""
    prefill: bool | None = None
    """Whether the reply continues the last message. By default it does if that is an assistant's, and not recorded."""
    previous: str | None = None
    """The `ModelReply.id` of the earlier reply whose conversation the messages continue."""
    system: str | None = None
    """A system prompt that the API sends apart from the messages. It comes first, and is not part of `previous`."""
    tools: list[Json] | None = None
    """OpenAI-style schemas, each with its `name` and `parameters` under `function`."""
    inherit: bool = False
    """Whether a `system` or `tools` of None means those of the call that `previous` answered."""
    read_calls: bool = True
    """Whether tool calls are parsed from the reply. Otherwise they stay text."""
    force_call: bool | str = False
    """The name of the tool that the reply must call, or else whether it must call any."""
    parallel_calls: bool = True
    """Whether the reply may call more than one tool."""
    schema: Json | None = None
    """The JSON schema that an answer must match."""
    max_tokens: int | None = None
    stop: list[str] = []
    template_kwargs: Json = {}
    """Variables for the chat template, each of which the template must read."""
    template_hints: Json = {}
    """Variables that agents send to every model, such as `reasoning_effort`. They apply if the template reads them."""
    count_only: bool = False
    """Whether the prompt is only counted. Nothing is sampled or recorded then, and the reply is empty."""


class ModelReply(msgspec.Struct, kw_only=True):
    """The model's whole turn."""

    id: str
    """Hexadecimal digits that are the same whenever this reply is sent. An API may put its own prefix before them."""
    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = []
    finish_reason: Literal["stop", "length"] = "stop"
    stop_string: str | None = None
    """The stop string that ended the reply, if one did."""
    prompt_tokens: int = 0
    sampled_tokens: int = 0
    reasoning_tokens: int = 0
    """How many of the sampled tokens are the thought's."""


class ReplyStart(msgspec.Struct, array_like=True):
    """What is known of a streamed reply before its first delta."""

    id: str
    prompt_tokens: int


class Delta(msgspec.Struct):
    """The next piece of a reply's text. All of the reasoning comes before any content."""

    part: Part
    text: str


class Refusal(msgspec.Struct):
    """The error that answers a request, with its HTTP status and one of the codes in docs/gateway.md."""

    status: int
    code: str
    message: str


class HttpError(RollstreamError):
    """An error that is answered with a given HTTP status and error code."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status, self.code = status, code


OnDelta = Callable[[ReplyStart | Delta], Awaitable[None]]
"""Takes a reply's start and then its deltas. They may end anywhere, or never come: the reply has the whole text."""
Answerer = Callable[[ModelCall, OnDelta | None], Awaitable[ModelReply | Refusal]]
"""Answers a call. It is given an `OnDelta` if the call is streamed."""


class Exchange(ABC):
    """One request of an API, which it translates to a `call`, and the translation of what answers it.

    A streamed response is `begin`, `delta` for each piece, and then `end` or `fail`. Each yields server-sent events.
    """

    call: ModelCall
    stream: bool

    @abstractmethod
    def body(self, reply: ModelReply) -> Json:
        """Return the body of a response that is not streamed."""

    @abstractmethod
    def begin(self, reply_id: str, prompt_tokens: int) -> Iterator[bytes]: ...

    @abstractmethod
    def delta(self, delta: Delta) -> Iterator[bytes]: ...

    @abstractmethod
    def end(self, reply: ModelReply) -> Iterator[bytes]:
        """Yield the tool calls and the closing events. The deltas have had all of the reasoning and the content."""

    @abstractmethod
    def fail(self, refusal: Refusal) -> Iterator[bytes]:
        """Yield an error that comes after the response's headers, with or without `begin` before it."""


class Api(ABC):
    """The translation of one route, such as `/v1/messages`."""

    @abstractmethod
    def read(self, body: bytes) -> Exchange:
        """Parse a request, which may block to decode images. Raises InputError for one that cannot be honoured."""

    @abstractmethod
    def error(self, refusal: Refusal) -> Json:
        """Return the body of an error response."""
