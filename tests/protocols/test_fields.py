"""Every field of the official clients' request types is honoured, ignored on purpose, or refused by name."""

import json
from typing import get_args

import pytest
from msgspec import inspect
from typing_extensions import get_type_hints, is_typeddict

from rollstream.errors import InputError
from rollstream.protocols import anthropic_messages, openai_responses
from rollstream.protocols.anthropic_messages.request import MessagesRequest
from rollstream.protocols.openai_responses.request import ResponsesRequest

HI = [{"role": "user", "content": "hi"}]
FUNCTION = {"type": "function", "name": "add"}
TOOL = {"name": "add", "input_schema": {}}
CONTINUE = {"type": "continue", "previous_message_id": "msg_ab"}


def their_objects(annotation):
    if is_typeddict(annotation):
        return [annotation]
    return [found for argument in get_args(annotation) for found in their_objects(argument)]


def our_objects(kind):
    if isinstance(kind, inspect.StructType):
        return [kind]
    inner = [kind.item_type] if isinstance(kind, inspect.ListType) else getattr(kind, "types", ())
    return [found for each in inner for found in our_objects(each)]


def tags_of(annotation):
    if isinstance(annotation, str):
        return {annotation}
    return {tag for argument in get_args(annotation) for tag in tags_of(argument)}


def unclassified(theirs, ours, path=""):
    """Yield the fields that we do not name, of each object of a client's whose `type` we take."""
    for their_object in their_objects(theirs):
        hints = get_type_hints(their_object)
        for struct in our_objects(ours):
            if struct.tag is not None and struct.tag not in tags_of(hints.get("type")):
                continue
            honoured = {field.encode_name: field.type for field in struct.fields}
            for name, hint in hints.items():
                if name in honoured:
                    yield from unclassified(hint, honoured[name], f"{path}{name}.")
                elif name not in {*struct.cls.IGNORED, *struct.cls.REFUSED, struct.tag_field}:
                    yield path + name


def test_every_field_of_the_openai_client_is_classified():
    from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

    assert not set(unclassified(ResponseCreateParamsStreaming, inspect.type_info(ResponsesRequest)))


@pytest.mark.slow
def test_every_field_of_the_anthropic_client_is_classified():
    from anthropic import types

    for module in types, types.beta:
        for params in module.message_create_params.MessageCreateParamsStreaming, module.MessageCountTokensParams:
            assert not set(unclassified(params, inspect.type_info(MessagesRequest)))


def test_a_field_that_is_not_classified_is_found(monkeypatch):
    from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

    monkeypatch.setattr(openai_responses.request._InputImage, "REFUSED", {})
    found = set(unclassified(ResponseCreateParamsStreaming, inspect.type_info(ResponsesRequest)))
    assert found == {"input.content.file_id", "input.output.file_id"}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"conversation": "conv_1"}, "`conversation` is not supported"),
        ({"prompt": {"id": "p"}}, "`prompt` is not supported"),
        ({"background": True}, "`background` is not supported: leave it out, or send false"),
        ({"truncation": "auto"}, '`truncation` is not supported: leave it out, or send "disabled"'),
        ({"context_management": [{"type": "compaction"}]}, "`context_management`"),
        ({"top_logprobs": 2}, "`top_logprobs`"),
        ({"include": ["message.output_text.logprobs"]}, "message.output_text.logprobs"),
        ({"reasoning": {"context": "current_turn"}}, "`reasoning.context`"),
        ({"newfangled": 1}, "`newfangled` is not a known field"),
        ({"tools": [FUNCTION, {"type": "web_search"}]}, "`tools[1]` has the type 'web_search'"),
        ({"tools": [FUNCTION | {"defer_loading": True}]}, "`tools[0].defer_loading`"),
        ({"tools": [FUNCTION, FUNCTION]}, "two tools have the name 'add'"),
        ({"tool_choice": {"type": "allowed_tools"}}, "`tool_choice` has the type 'allowed_tools'"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "`input[0]` has the type 'item_reference'"),
        ({"input": [{"type": "reasoning", "encrypted_content": "a"}]}, "`input[0].encrypted_content`"),
        ({"input": user({"type": "input_file"})}, "`input[0].content[0]` has the type 'input_file'"),
        ({"input": user({"type": "input_image", "file_id": "a"})}, "`input[0].content[0].file_id`"),
        ({"input": user({"type": "input_image", "image_url": "cat.png"})}, "is not opened or fetched"),
        ({"input": [{"type": "function_call", "call_id": "1", "name": "add", "arguments": "{"}]}, "not JSON"),
        ({"input": [{"type": ["message"]}]}, "has the type ['message']"),
        ({"input": [3]}, "$.input[0]"),
        ({"input": []}, "there is no `input`"),
        ({"max_output_tokens": 0}, "$.max_output_tokens"),
    ],
)
def test_a_responses_request_is_refused_by_name(fields, words):
    with pytest.raises(InputError) as raised:
        openai_responses.API.read(json.dumps({"input": HI} | fields).encode())
    assert words in str(raised.value)


def result(**fields):
    return user({"type": "tool_result", "tool_use_id": "1", **fields})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"mcp_servers": [{"type": "url"}]}, "`mcp_servers` is not supported"),
        ({"container": "c"}, "`container`"),
        ({"compaction": {"type": "summarize"}}, "`compaction`"),
        ({"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "`context_management`"),
        ({"resumption": {"type": "enabled"}}, "`resumption`"),
        ({"output_config": {"task_budget": {"total": 9}}}, "`output_config.task_budget`"),
        ({"thinking": {"type": "between_tools"}}, "'between_tools'"),
        ({"tools": [TOOL, {"type": "bash_20250124", "name": "bash"}]}, "`tools[1]` has the type 'bash_20250124'"),
        ({"tool_choice": {"type": "tool"}}, "a `name` goes with the type 'tool'"),
        ({"messages": user({"type": "document"})}, "`messages[0].content[0]` has the type 'document'"),
        ({"messages": user({"type": "image", "source": {"type": "file"}})}, "source` has the type 'file'"),
        ({"messages": user({"type": "image", "source": {"type": "url", "url": "cat.png"}})}, "not opened or fetched"),
        ({"messages": user({"type": "thinking", "thinking": "a"})}, "the user cannot have a `thinking` block"),
        ({"messages": result(status="running")}, "'running'"),
        ({"messages": result(content=[{"type": "tool_reference", "tool_name": "add"}])}, "names 'add'"),
        ({"thread": CONTINUE, "tools": [TOOL | {"defer_loading": True}]}, "`defer_loading` cannot be used to continue"),
        ({"messages": []}, "there are no `messages`"),
    ],
)
def test_a_messages_request_is_refused_by_name(fields, words):
    with pytest.raises(InputError) as raised:
        anthropic_messages.API.read(json.dumps({"messages": HI} | fields).encode())
    assert words in str(raised.value)


@pytest.mark.parametrize("api", [openai_responses.API, anthropic_messages.API])
@pytest.mark.parametrize("body", [b"", b"[]", b"null", b"\xff", b"[" * 100_000], ids=range(5))
def test_a_body_that_is_no_request_is_refused(api, body):
    with pytest.raises(InputError):
        api.read(body)


def test_fields_that_ask_for_nothing_or_are_overridden_leave_the_call_as_it_is():
    def call(api, **fields):
        return api.read(json.dumps(fields).encode()).call

    neutral = {"temperature": 0, "store": False, "truncation": "disabled", "conversation": None, "metadata": {"a": "b"}}
    assert call(openai_responses.API, input=HI, **neutral) == call(openai_responses.API, input="hi")
    keep_thoughts = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    neutral = {"top_k": 1, "context_management": keep_thoughts, "thinking": {"type": "adaptive", "display": "omitted"}}
    assert call(anthropic_messages.API, messages=HI, **neutral) == call(anthropic_messages.API, messages=HI)
