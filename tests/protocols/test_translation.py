"""Requests become calls, and replies become bodies and events that are valid by the official clients' own types."""

import json
from functools import cache
from typing import get_args

import pydantic
import pytest
from msgspec.structs import replace

import rollstream as rs
from rollstream.protocols import anthropic_messages, openai_responses
from rollstream.protocols.calls import Delta, ModelReply, Refusal
from rollstream.rendering.tool_calls import ToolCall
from rollstream.wire.messages import normalize
from tests.support.vision import png

pytestmark = pytest.mark.slow

HI = {"role": "user", "content": "hi"}
CALLS = [ToolCall("c1", "add", {"a": 2, "b": None}), ToolCall("c2", "say", {"text": "é\n"})]
WHOLE = ModelReply(
    id="ab", content="Two calls.", reasoning="Hm.", calls=CALLS, prompt_tokens=7, sampled_tokens=5, reasoning_tokens=2
)
REPLIES = {
    "whole": WHOLE,
    "text": replace(WHOLE, reasoning="", calls=[]),
    "calls": replace(WHOLE, reasoning="", content=""),
    "thought and calls": replace(WHOLE, content=""),
    "cut in its text": replace(WHOLE, calls=[], finish_reason="length"),
    "cut in its thought": replace(WHOLE, content="", calls=[], finish_reason="length"),
    "empty": ModelReply(id="ab"),
}
each_reply = pytest.mark.parametrize("reply", REPLIES.values(), ids=REPLIES)
RED = rs.image(png("red"))


def responses(**fields):
    return openai_responses.API.read(json.dumps({"model": "m", "input": "hi"} | fields).encode())


def messages(**fields):
    return anthropic_messages.API.read(json.dumps({"model": "m", "messages": [HI]} | fields).encode())


def undeclared(value):
    """Yield the keys of a parsed value that its type does not declare."""
    if isinstance(value, pydantic.BaseModel):
        yield from value.model_extra or ()
        value = list(vars(value).values())
    for item in value if isinstance(value, list) else ():
        yield from undeclared(item)


@cache
def classes_by_tag(union):
    classes = get_args(get_args(union)[0])
    return {get_args(each.model_fields["type"].annotation)[0]: each for each in classes}


def valid(kind, data, extra=()):
    """Parse strictly, as a class or as the member of an annotated union that has the data's `type`."""
    parsed = (kind if isinstance(kind, type) else classes_by_tag(kind)[data["type"]]).model_validate(data, strict=True)
    assert set(undeclared(parsed)) <= set(extra)
    return parsed


def decoded(events):
    for event in events:
        name, data = event.decode().removesuffix("\n\n").split("\n")
        yield (data := json.loads(data.removeprefix("data: ")))
        assert name == f"event: {data['type']}"


def streamed(exchange, reply):
    """Return the events of a reply that comes a character at a time."""
    events = list(exchange.begin(reply.id, reply.prompt_tokens))
    for part in "reasoning", "content":
        for character in getattr(reply, part):
            events += exchange.delta(Delta(part, character))
    return list(decoded([*events, *exchange.end(reply)]))


def recorded(reply):
    thought = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
    calls = [call.as_dict() for call in reply.calls]
    return normalize([{"role": "assistant", "content": reply.content, "tool_calls": calls} | thought])[0]


@each_reply
def test_a_response_is_valid_whole_and_streamed_and_comes_back_as_the_recorded_message(reply):
    from openai.types.responses import Response, ResponseStreamEvent

    tools = [{"type": "function", "name": "add"}, {"type": "namespace", "name": "n", "description": "", "tools": []}]
    exchange = responses(tools=tools, tool_choice={"type": "function", "name": "add"})
    response = valid(Response, exchange.body(reply))
    assert response.status == ("incomplete" if reply.finish_reason == "length" else "completed")
    assert (response.id, response.output_text) == ("resp_ab", reply.content)
    assert response.usage.total_tokens == reply.prompt_tokens + reply.sampled_tokens
    assert response.usage.output_tokens_details.reasoning_tokens == reply.reasoning_tokens

    events = [valid(ResponseStreamEvent, event) for event in streamed(exchange, reply)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[-1].type, events[-1].response) == (f"response.{response.status}", response)
    done = [(event.output_index, event.item) for event in events if event.type == "response.output_item.done"]
    assert done == list(enumerate(response.output))
    for name, text in ("reasoning_text", reply.reasoning), ("output_text", reply.content):
        assert [event.delta for event in events if event.type == f"response.{name}.delta"] == list(text)

    items = [item.model_dump() for item in response.output]
    assert responses(input=[HI, *items, HI]).call.messages == [HI, recorded(reply), HI]
    items = [item for item in items if item["type"] != "reasoning"]
    assert responses(input=[HI, *items, HI]).call.messages == [HI, recorded(replace(reply, reasoning="")), HI]


@each_reply
def test_a_message_is_valid_whole_and_streamed_and_comes_back_as_the_recorded_message(reply):
    from anthropic.lib.streaming._messages import accumulate_event
    from anthropic.types import Message, RawMessageStreamEvent
    from anthropic.types.beta import BetaMessage, BetaRawMessageStreamEvent

    body = messages().body(reply)
    message = valid(Message, body)
    valid(BetaMessage, body)
    reason = "max_tokens" if reply.finish_reason == "length" else "tool_use" if reply.calls else "end_turn"
    assert (message.id, message.stop_reason) == ("msg_ab", reason)
    assert (message.usage.input_tokens, message.usage.output_tokens) == (reply.prompt_tokens, reply.sampled_tokens)

    snapshot, buffers = None, {}
    for event in streamed(messages(), reply):
        valid(BetaRawMessageStreamEvent, event)
        snapshot = accumulate_event(
            event=valid(RawMessageStreamEvent, event), current_snapshot=snapshot, json_bufs=buffers
        )
    assert snapshot.model_dump(exclude_none=True) == message.model_dump(exclude_none=True)

    blocks = [block.model_dump() for block in message.content]
    for sent_back in [blocks], [[block] for block in blocks]:
        turns = [{"role": "assistant", "content": content} for content in sent_back]
        assert messages(messages=[HI, *turns, HI]).call.messages == [HI, recorded(reply), HI]


def test_only_a_stop_string_of_the_requests_is_a_stop_sequence():
    exchange = messages(stop_sequences=["END"])
    bodies = [exchange.body(ModelReply(id="ab", stop_string=stop)) for stop in ("END", "</task>")]
    assert [(body["stop_reason"], body["stop_sequence"]) for body in bodies] == [
        ("stop_sequence", "END"),
        ("end_turn", None),
    ]


@pytest.mark.parametrize(
    ("prefill", "content", "text"), [("It is", "It is 5", " 5"), (" It", "It", ""), ("<think>So", "5 < 6", "5 < 6")]
)
def test_a_replys_text_leaves_out_its_prefill(prefill, content, text):
    start, reply = {"role": "assistant", "content": prefill}, ModelReply(id="ab", content=content)
    exchange = messages(messages=[HI, start])
    assert exchange.call.prefill and exchange.body(reply)["content"] == [{"type": "text", "text": text}]
    assert "".join(event.get("delta", {}).get("text", "") for event in streamed(exchange, reply)) == text
    exchange = responses(input=[HI, start | {"status": "incomplete"}])
    assert exchange.call.prefill and exchange.body(reply)["output"][0]["content"][0]["text"] == text
    assert responses(input=[HI, start]).call.prefill is False


def test_two_replies_in_a_row_stay_two_messages_of_a_responses_request():
    first, second = REPLIES["text"], WHOLE
    items = [item for reply in (first, first, second) for item in responses().body(reply)["output"]]
    assert responses(input=[HI, *items]).call.messages == [HI, recorded(first), recorded(first), recorded(second)]


def test_errors_are_valid_also_in_a_stream():
    from anthropic.types import ErrorResponse
    from openai.types import ErrorObject
    from openai.types.responses import ResponseStreamEvent

    kinds = {400: "invalid_request", 401: "authentication", 404: "not_found", 410: "invalid_request", 502: "api"}
    for status, kind in kinds.items():
        refusal = Refusal(status, "a_code", "why")
        assert valid(ErrorObject, openai_responses.API.error(refusal)["error"]).code == "a_code"
        exchange = responses()
        events = decoded([*exchange.begin("ab", 1), *exchange.fail(refusal)])
        *_, error, failed = (valid(ResponseStreamEvent, event, extra=["error"]) for event in events)
        assert (error.code, failed.response.status, failed.response.error.message) == ("a_code", "failed", "why")
        assert [event["type"] for event in decoded(responses().fail(refusal))] == ["error"]
        (event,) = decoded(messages().fail(refusal))
        assert event == anthropic_messages.API.error(refusal)
        assert valid(ErrorResponse, event, extra=["code"]).error.type == f"{kind}_error"


def test_both_apis_give_the_same_call_for_the_same_request():
    schema, picture = {"type": "object", "properties": {"a": {"const": None}}}, {"type": "image", "image": RED}
    image = {"type": "input_image", "image_url": RED.data_url, "detail": "auto"}
    by_responses = responses(
        instructions="Be brief.",
        input=[
            {"role": "user", "content": [{"type": "input_text", "text": "See"}, image]},
            {"type": "function_call", "call_id": "c1", "name": "look", "arguments": "{}"},
            {"type": "function_call", "call_id": "c2", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c1", "output": [image]},
            {"type": "function_call_output", "call_id": "c2", "output": "Error: dark"},
            HI,
            {"role": "developer", "content": "One."},
            {"role": "system", "content": "Two."},
        ],
        previous_response_id="resp_ab",
        tools=[{"type": "function", "name": "look", "description": "Looks.", "parameters": schema, "strict": True}],
        tool_choice="required",
        parallel_tool_calls=False,
        max_output_tokens=9,
        text={"format": {"type": "json_schema", "name": "A", "schema": schema}},
        reasoning={"effort": "low"},
    ).call
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": RED.data_url[22:]}}
    results = [
        {"type": "tool_result", "tool_use_id": "c1", "content": [image]},
        {"type": "tool_result", "tool_use_id": "c2", "content": "dark", "is_error": True},
    ]
    uses = [{"type": "tool_use", "id": call_id, "name": "look", "input": {}} for call_id in ("c1", "c2")]
    by_messages = messages(
        system=[{"type": "text", "text": text} for text in ("x-anthropic-billing-header: a=1;", "Be brief.")],
        messages=[
            {"role": "user", "content": [{"type": "text", "text": "See"}, image]},
            {"role": "assistant", "content": uses},
            {"role": "user", "content": [*results, {"type": "text", "text": "hi", "cache_control": {}}]},
            {"role": "system", "content": "One.\n\nTwo.", "output_config": {"effort": "low"}},
        ],
        thread={"type": "continue", "previous_message_id": "msg_ab"},
        tools=[{"name": "look", "description": "Looks.", "input_schema": schema}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
        max_tokens=9,
        output_config={"format": {"type": "json_schema", "schema": schema}, "effort": "high"},
    ).call
    assert by_messages.inherit and by_responses == replace(by_messages, inherit=False)
    call = by_responses
    assert [message["content"] for message in call.messages] == [
        [{"type": "text", "text": "See"}, picture],
        *("", [picture], "Error: dark", "hi", "One.\n\nTwo."),
    ]
    assert (call.previous, call.system, call.schema, call.max_tokens) == ("ab", "Be brief.", schema, 9)
    assert (call.force_call, call.parallel_calls, call.template_hints) == (True, False, {"reasoning_effort": "low"})
    assert call.tools[0]["function"] == {"name": "look", "description": "Looks.", "parameters": schema}


def test_texts_in_a_row_do_not_run_together():
    parts, blocks = ([{"type": kind, "text": text} for text in "12"] for kind in ("input_text", "text"))
    output = {"type": "function_call_output", "call_id": "c1", "output": parts}
    result = {"type": "tool_result", "tool_use_id": "c1", "content": blocks}
    by_responses = responses(input=[output, {"role": "user", "content": parts}]).call
    by_messages = messages(system=blocks, messages=[{"role": "user", "content": [result, *blocks]}]).call
    contents = [message["content"] for message in (*by_responses.messages, *by_messages.messages)]
    assert [by_messages.system, *contents] == ["1\n2"] * 5


@pytest.mark.parametrize(
    ("content", "shown"), [("Errors: 0", "Error: Errors: 0"), ("Error: dark", "Error: dark"), ([], "Error: ")]
)
def test_a_failed_result_says_so_once(content, shown):
    result = {"type": "tool_result", "tool_use_id": "c1", "content": content, "is_error": True}
    assert messages(messages=[{"role": "user", "content": [result]}]).call.messages[0]["content"] == shown


def test_a_tool_of_a_namespace_has_one_name_for_the_model_and_two_for_the_client():
    tools = [{"type": "namespace", "name": "math", "description": "Sums.", "tools": [{"name": "add"}]}]
    exchange, reply = responses(tools=tools), ModelReply(id="ab", calls=[ToolCall("c1", "math__add", {})])
    assert [tool["function"]["name"] for tool in exchange.call.tools] == ["math__add"]
    (item,) = exchange.body(reply)["output"]
    assert (item["namespace"], item["name"]) == ("math", "add")
    assert responses(input=[HI, item]).call.messages[1] == recorded(reply)


def test_a_deferred_tool_is_offered_once_a_result_refers_to_it():
    tools = [{"name": "search", "input_schema": {}}, {"name": "add", "input_schema": {}, "defer_loading": True}]
    found = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "tool_reference", "tool_name": "add"}]}
    calls = [messages(tools=tools, messages=[{"role": "user", "content": each}]).call for each in ("hi", [found])]
    assert [[tool["function"]["name"] for tool in call.tools] for call in calls] == [["search"], ["search", "add"]]
