"""A request of OpenAI's Responses API, and its translation to a model call."""

from collections.abc import Iterator
from typing import Annotated, Literal

import msgspec

from rollstream.protocols.blocks import function_tool, joined
from rollstream.protocols.calls import Json, ModelCall
from rollstream.protocols.fields import SAMPLING_FIELDS, Fields
from rollstream.wire import Message

ID_PREFIX = "resp_"
_DIRECT_CALLER = {"caller": ({"type": "direct"},)}


class _InputText(Fields, tag="input_text"):
    """A part of a message, or of a tool's output."""

    IGNORED = frozenset({"prompt_cache_breakpoint"})

    text: str


class _OutputText(Fields, tag="output_text"):
    """A part of a reply that is sent back. The client's `parse` adds `parsed` to it."""

    IGNORED = frozenset({"annotations", "logprobs", "parsed"})

    text: str


class _InputImage(Fields, tag="input_image"):
    """An image, as a data URL."""

    IGNORED = frozenset({"prompt_cache_breakpoint"})
    REFUSED = {"file_id": ()}

    image_url: str
    detail: str = "auto"


class _MessageItem(Fields, tag="message"):
    """A message, or the text of a reply."""

    IGNORED = frozenset({"id", "phase"})

    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_InputText | _OutputText | _InputImage]
    status: Literal["completed", "in_progress", "incomplete"] = "completed"

    def message(self) -> Message:
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": msgspec.to_builtins(self.content),
        }


class _ReasoningText(Fields, tag="reasoning_text"):
    """A part of a thought."""

    text: str


class _SummaryText(Fields, tag="summary_text"):
    """A part of a thought's summary, which stands for the thought where an item has nothing else."""

    text: str


class _ReasoningItem(Fields, tag="reasoning"):
    """The thought of a reply."""

    IGNORED = frozenset({"id", "status"})
    REFUSED = {"encrypted_content": ("",)}

    content: list[_ReasoningText] = []
    summary: list[_SummaryText] = []

    def message(self) -> Message:
        thought = "".join(part.text for part in self.content) or "\n\n".join(part.text for part in self.summary)
        return {"role": "assistant"} | ({"reasoning_content": thought} if thought else {})


class _CallItem(Fields, tag="function_call"):
    """One of a reply's tool calls. The client's `parse` adds `parsed_arguments` to it."""

    IGNORED = frozenset({"id", "status", "parsed_arguments"})
    REFUSED = {"async": (False,), **_DIRECT_CALLER}

    call_id: str
    name: str
    arguments: str
    namespace: str = ""

    def message(self) -> Message:
        call = {"id": self.call_id, "name": _qualified(self.namespace, self.name), "arguments": self.arguments}
        return {"role": "assistant", "tool_calls": [call]}


class _CallOutputItem(Fields, tag="function_call_output"):
    """The result of a tool call."""

    IGNORED = frozenset({"id", "status", "name", "namespace"})
    REFUSED = _DIRECT_CALLER

    call_id: str
    output: str | list[_InputText | _InputImage]

    def message(self) -> Message:
        return {"role": "tool", "tool_call_id": self.call_id, "content": msgspec.to_builtins(self.output)}


class _FunctionTool(Fields, tag="function"):
    """A tool that the client runs."""

    IGNORED = frozenset({"strict", "output_schema"})
    REFUSED = {"async": (False,), "defer_loading": (False,), "allowed_callers": (["direct"],)}

    name: str
    description: str = ""
    parameters: Json = msgspec.field(default_factory=lambda: {"type": "object", "properties": {}})


class _Namespace(Fields, tag="namespace"):
    """A group of tools. No chat template has groups, so the model sees the group's name before each tool's."""

    name: str
    tools: list[_FunctionTool]
    description: str = ""


class _FunctionChoice(Fields, tag="function"):
    """A `tool_choice` that forces a call of one function."""

    name: str


class _PlainFormat(Fields, tag="text"):
    """The format of a reply that may be any text."""


class _ObjectFormat(Fields, tag="json_object"):
    """The format of a reply that may be any JSON object."""


class _SchemaFormat(Fields, tag="json_schema"):
    """The format of a reply that must match a schema."""

    IGNORED = frozenset({"name", "description", "strict"})

    schema: Json


class _TextOptions(Fields):
    """The form of the reply's text."""

    format: _PlainFormat | _ObjectFormat | _SchemaFormat | None = None
    verbosity: str | None = None


class _ReasoningOptions(Fields):
    """How the model is to think. The thought itself is always returned, and no summary of it."""

    IGNORED = frozenset({"summary", "generate_summary"})
    REFUSED = {"context": ("auto", "all_turns"), "mode": ("standard",), "experimental": ({},)}

    effort: str | None = None


class ResponsesRequest(Fields):
    """The body of a request to `/v1/responses`."""

    IGNORED = SAMPLING_FIELDS | {
        *("metadata", "client_metadata", "user", "safety_identifier", "access_programs", "service_tier"),
        *("store", "storage_routing", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        # The second limits only the calls of hosted tools.
        *("stream_options", "max_tool_calls"),
    }
    REFUSED = {
        "background": (False,),
        "background_options": ({},),
        "context_management": ([],),
        "conversation": (),
        "image": ({}, {"context_compression": "auto"}, {"context_compression": "disabled"}),
        "moderation": (),
        "prompt": (),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    input: str | list[_MessageItem | _ReasoningItem | _CallItem | _CallOutputItem] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    model: str = ""
    tools: list[_FunctionTool | _Namespace] = []
    tool_choice: Literal["auto", "none", "required"] | _FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    text: _TextOptions = msgspec.field(default_factory=_TextOptions)
    reasoning: _ReasoningOptions = msgspec.field(default_factory=_ReasoningOptions)
    include: list[str] = []
    stream: bool = False
    chat_template_kwargs: Json = {}

    def __post_init__(self) -> None:
        if not self.input and self.previous_response_id is None:
            raise ValueError("there is no `input`")
        # What else can be included is either about hosted tools, or a thought, which is there in plain text.
        if "message.output_text.logprobs" in self.include:
            raise ValueError("`include` asks for 'message.output_text.logprobs', which only the trainer gets")

    def functions(self) -> Iterator[tuple[Json, Json]]:
        """Yield each tool's schema as the model sees it, and the fields by which a call names it to the client."""
        for tool in self.tools:
            if isinstance(tool, _FunctionTool):
                yield function_tool(tool.name, tool.description, tool.parameters), {"name": tool.name}
                continue
            for member in tool.tools:
                description = "\n".join(filter(None, (tool.description, member.description)))
                schema = function_tool(_qualified(tool.name, member.name), description, member.parameters)
                yield schema, {"name": member.name, "namespace": tool.name}

    def model_call(self) -> ModelCall:
        items = [_MessageItem("user", self.input)] if isinstance(self.input, str) else self.input
        choice, previous = self.tool_choice, self.previous_response_id
        hints = {"reasoning_effort": self.reasoning.effort, "verbosity": self.text.verbosity}
        thinking = {"enable_thinking": False} if self.reasoning.effort == "none" else {}
        return ModelCall(
            messages=joined((item.message(), _is_unfinished(item)) for item in items),
            prefill=bool(items) and _is_unfinished(items[-1]),
            previous=previous and previous.removeprefix(ID_PREFIX),
            system=self.instructions or None,
            tools=[schema for schema, _ in self.functions()] or None,
            read_calls=choice != "none",
            force_call=choice.name if isinstance(choice, _FunctionChoice) else choice == "required",
            parallel_calls=self.parallel_tool_calls,
            schema=self._schema(),
            max_tokens=self.max_output_tokens,
            template_kwargs=self.chat_template_kwargs,
            template_hints={name: value for name, value in hints.items() if value} | thinking,
        )

    def _schema(self) -> Json | None:
        if isinstance(form := self.text.format, _SchemaFormat):
            return form.schema
        return {"type": "object"} if isinstance(form, _ObjectFormat) else None


def _is_unfinished(item: Fields) -> bool:
    return isinstance(item, _MessageItem) and item.role == "assistant" and item.status != "completed"


def _qualified(namespace: str, name: str) -> str:
    # Some reply formats end a tool's name at a dot.
    return f"{namespace}__{name}" if namespace else name
