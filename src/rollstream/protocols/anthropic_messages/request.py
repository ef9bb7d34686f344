"""A request of Anthropic's Messages API, and its translation to a model call."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Literal

import msgspec

from rollstream.protocols.blocks import function_tool, joined
from rollstream.protocols.calls import Json, ModelCall
from rollstream.protocols.fields import SAMPLING_FIELDS, Fields
from rollstream.wire import Message

ID_PREFIX = "msg_"
# Claude Code sends this header as a block of the system prompt, and its value may differ from request to request.
_BILLING_HEADER = "x-anthropic-billing-header:"


class _TextBlock(Fields, tag="text"):
    """A text. The client's `parse` adds `parsed_output` to a reply's."""

    IGNORED = frozenset({"cache_control", "citations", "parsed_output"})

    text: str

    def part(self) -> Json:
        return {"type": "text", "text": self.text}


class _Base64Source(Fields, tag="base64"):
    """The bytes of an image, which tell its format."""

    IGNORED = frozenset({"media_type"})

    data: str


class _UrlSource(Fields, tag="url"):
    """The address of an image, which must be a data URL."""

    url: str


class _ImageBlock(Fields, tag="image"):
    """An image."""

    IGNORED = frozenset({"cache_control"})
    REFUSED = {"transformations": ({}, {"oversized_image": "downsize"})}

    source: _Base64Source | _UrlSource

    def part(self) -> Json:
        return {"type": "image", "source": msgspec.to_builtins(self.source)}


class _ThinkingBlock(Fields, tag="thinking"):
    """The thought of a reply. Its signature is not needed, since the thought is compared with the recorded one."""

    IGNORED = frozenset({"signature"})

    thinking: str


class _ToolUseBlock(Fields, tag="tool_use"):
    """One of a reply's tool calls."""

    IGNORED = frozenset({"cache_control"})
    REFUSED = {"caller": ({"type": "direct"},), "toolset_name": ()}

    id: str
    name: str
    input: Json


class _ToolReferenceBlock(Fields, tag="tool_reference"):
    """The part of a tool's result that offers a deferred tool to the model."""

    IGNORED = frozenset({"cache_control"})

    tool_name: str

    def part(self) -> Json:
        return _TextBlock(f"The tool {self.tool_name} is now available.").part()


class _ToolResultBlock(Fields, tag="tool_result"):
    """The result of a tool call."""

    IGNORED = frozenset({"cache_control"})
    REFUSED = {"toolset_name": ()}

    tool_use_id: str
    content: str | list[_TextBlock | _ImageBlock | _ToolReferenceBlock] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def message(self) -> Message:
        blocks = [_TextBlock(self.content)] if isinstance(self.content, str) else self.content
        parts = [block.part() for block in blocks]
        # No chat template has a flag for a failure, so the text says it, as that of a workflow's own tool does.
        if self.is_error or self.status == "failed":
            text = parts.pop(0)["text"] if parts and "text" in parts[0] else ""
            parts.insert(0, _TextBlock(f"Error: {text.removeprefix('Error: ')}").part())
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": parts}


_Block = _TextBlock | _ImageBlock | _ThinkingBlock | _ToolUseBlock | _ToolResultBlock
_BLOCKS_OF_ROLE: dict[str, tuple[type[Fields], ...]] = {
    "system": (_TextBlock,),
    "user": (_TextBlock, _ImageBlock, _ToolResultBlock),
    "assistant": (_TextBlock, _ThinkingBlock, _ToolUseBlock),
}


class _TurnConfig(Fields):
    """The settings that a system message changes for the turns after it."""

    effort: str | None = None


class _BlockMessage(Fields):
    """A message as the client sent it."""

    REFUSED = {"clear_at": ("never",)}

    role: Literal["system", "user", "assistant"]
    content: str | list[_Block] = []
    output_config: _TurnConfig | None = None

    def __post_init__(self) -> None:
        for block in self.blocks:
            if not isinstance(block, _BLOCKS_OF_ROLE[self.role]):
                raise ValueError(f"a message of the {self.role} cannot have a `{block.__struct_config__.tag}` block")

    @property
    def blocks(self) -> Sequence[_Block]:
        return [_TextBlock(self.content)] if isinstance(self.content, str) else self.content

    def messages(self) -> Iterator[Message]:
        """Yield the message, or several where it has the results of tools."""
        if self.role == "assistant":
            yield self._reply()
        elif self.role == "user" and not self.blocks:
            yield {"role": "user", "content": ""}
        else:
            for _, run in groupby(self.blocks, lambda block: isinstance(block, _ToolResultBlock)):
                blocks = list(run)
                yield from (block.message() for block in blocks if isinstance(block, _ToolResultBlock))
                if parts := [block.part() for block in blocks if isinstance(block, _TextBlock | _ImageBlock)]:
                    yield {"role": self.role, "content": parts}

    def _reply(self) -> Message:
        blocks = self.blocks
        thought = "".join(block.thinking for block in blocks if isinstance(block, _ThinkingBlock))
        calls = [block for block in blocks if isinstance(block, _ToolUseBlock)]
        return {
            "role": "assistant",
            "content": [block.text for block in blocks if isinstance(block, _TextBlock)],
            "tool_calls": [{"id": call.id, "name": call.name, "arguments": call.input} for call in calls],
        } | ({"reasoning_content": thought} if thought else {})


class _CustomTool(Fields, tag="custom"):
    """A tool that the client defines and runs."""

    IGNORED = frozenset({"cache_control", "strict", "eager_input_streaming"})
    REFUSED = {"allowed_callers": (["direct"],)}

    name: str
    input_schema: Json
    description: str = ""
    input_examples: list[Json] = []
    defer_loading: bool = False

    def schema(self) -> Json:
        examples = [f"Example input: {msgspec.json.encode(example).decode()}" for example in self.input_examples]
        return function_tool(self.name, "\n".join(filter(None, (self.description, *examples))), self.input_schema)


class _ToolChoice(Fields):
    """Whether the reply calls tools."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def __post_init__(self) -> None:
        if (self.type == "tool") != bool(self.name):
            raise ValueError("a `name` goes with the type 'tool', and with no other")


class _ThinkingConfig(Fields):
    """Whether the model thinks. With `adaptive`, the chat template's own setting applies."""

    IGNORED = frozenset({"budget_tokens", "display", "block_binding"})

    type: Literal["enabled", "disabled", "adaptive"] = "adaptive"


class _JsonFormat(Fields, tag="json_schema"):
    """The format of a reply that must match a schema."""

    schema: Json


class _OutputConfig(Fields):
    """The form of the reply, and the effort to spend on it."""

    REFUSED = {"task_budget": ()}

    effort: str | None = None
    format: _JsonFormat | None = None


class _NewThread(Fields, tag="create"):
    """Asks that the reply can be continued, which every reply can."""


class _ContinuedThread(Fields, tag="continue"):
    """Names the reply that the request's messages follow."""

    previous_message_id: str


class MessagesRequest(Fields):
    """The body of a request to `/v1/messages` or `/v1/messages/count_tokens`."""

    IGNORED = SAMPLING_FIELDS | {
        *("metadata", "cache_control", "diagnostics", "billing_policy", "user_profile_id", "workspace_id", "betas"),
        *("service_tier", "speed", "inference_geo", "server_timeout_minutes"),
        # Another model is asked only after a refusal by a safety classifier, and there is none.
        *("fallbacks", "fallback_credit_token"),
    }
    REFUSED = {
        "compaction": (),
        "container": (),
        "context_management": ({}, {"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
    }

    messages: list[_BlockMessage]
    system: str | list[_TextBlock] | None = None
    thread: _NewThread | _ContinuedThread | None = None
    model: str = ""
    tools: list[_CustomTool] | None = None
    tool_choice: _ToolChoice = msgspec.field(default_factory=_ToolChoice)
    max_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    stop_sequences: list[Annotated[str, msgspec.Meta(min_length=1)]] = []
    thinking: _ThinkingConfig = msgspec.field(default_factory=_ThinkingConfig)
    output_config: _OutputConfig = msgspec.field(default_factory=_OutputConfig)
    stream: bool = False
    chat_template_kwargs: Json = {}

    def model_call(self, count_only: bool) -> ModelCall:
        # In this API an assistant's message is always continued by what follows it directly, be that the reply.
        messages = joined((message, True) for given in self.messages for message in given.messages())
        previous = self.thread.previous_message_id if isinstance(self.thread, _ContinuedThread) else None
        if not messages and previous is None:
            raise ValueError("there are no `messages`")
        choice, form = self.tool_choice, self.output_config.format
        return ModelCall(
            messages=messages,
            prefill=bool(messages) and messages[-1]["role"] == "assistant",
            previous=previous and previous.removeprefix(ID_PREFIX),
            system=None if self.system is None else _system_prompt(self.system),
            tools=self._offered_tools(),
            inherit=True,
            read_calls=choice.type != "none",
            force_call=choice.name or choice.type == "any",
            parallel_calls=not choice.disable_parallel_tool_use,
            schema=form.schema if form else None,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            template_kwargs=self.chat_template_kwargs,
            template_hints=self._hints(),
            count_only=count_only,
        )

    def _offered_tools(self) -> list[Json] | None:
        """Return the tools that the model sees: a deferred one only once a tool's result has referred to it."""
        results = [block for given in self.messages for block in given.blocks if isinstance(block, _ToolResultBlock)]
        named = {
            part.tool_name for result in results for part in result.content if isinstance(part, _ToolReferenceBlock)
        }
        if missing := named - {tool.name for tool in self.tools or ()}:
            raise ValueError(f"a `tool_reference` names {min(missing)!r}, which is not among this request's `tools`")
        if self.tools is None:
            return None
        offered = [tool.schema() for tool in self.tools if not tool.defer_loading or tool.name in named]
        if len(offered) < len(self.tools) and isinstance(self.thread, _ContinuedThread):
            # An earlier message of the thread may have referred to the tool, which would now vanish.
            raise ValueError("`defer_loading` cannot be used to continue a `thread`: send the whole conversation")
        return offered

    def _hints(self) -> Json:
        hints: Json = {} if self.thinking.type == "adaptive" else {"enable_thinking": self.thinking.type == "enabled"}
        for config in (self.output_config, *(message.output_config for message in self.messages)):
            if config and config.effort:
                hints["reasoning_effort"] = config.effort
        return hints


def _system_prompt(system: str | list[_TextBlock]) -> str:
    texts = [system] if isinstance(system, str) else [block.text for block in system]
    return "\n".join(text for text in texts if not text.startswith(_BILLING_HEADER) or "\n" in text.strip())
