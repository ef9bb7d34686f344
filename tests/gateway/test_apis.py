"""The official clients of the Responses and the Messages API, unmodified, against the gateway. Replies are scripted."""

import asyncio
import json
import re
from functools import partial

import openai
import pydantic
import pytest

from rollstream.engines.sim import SimEngine
from rollstream.gateway.service import KEY_VARIABLE
from tests.support.api_agents import (
    ANSWER,
    MESSAGES_ADD,
    QUESTION,
    RESPONSES_ADD,
    assert_one_experience,
    crash,
    output_of,
    results_of,
    scripted,
)
from tests.support.scripted import text_of
from tests.support.templates import save_tokenizer, source_of

pytestmark = pytest.mark.slow

ONE = {"id": "one"}
ROOMY = {"sampling": {"max_tokens": 200}, "runners": {"count": 1}}
ASK = {"model": "any", "max_tokens": 1000}


class Total(pydantic.BaseModel):
    total: int


def responses_client(agent, sample):
    return agent.client(sample, _strict_response_validation=True).responses


@pytest.mark.parametrize("by_id", [False, True])
async def test_a_responses_episode_is_one_experience_across_a_crash(gateway, monkeypatch, by_id):
    served, agent = scripted(monkeypatch), await gateway(**ROOMY)
    sample = await agent.open(ONE)
    client, request = responses_client(agent, sample), {"input": [QUESTION]}
    fixed = {"model": "any", "instructions": "Be brief.", "tools": [RESPONSES_ADD]}

    def following(response):
        outputs = [output_of(item) for item in response.output if item.type == "function_call"]
        if by_id:
            return {"input": outputs, "previous_response_id": response.id}
        return {"input": [*request["input"], *response.output, *outputs]}

    first = await client.create(**fixed, **request)
    assert [json.loads(call.arguments) for call in first.output] == [{"a": 2, "b": 3}, {"a": 4, "b": 5}]
    request = following(first)
    await crash(agent)
    async with client.stream(**fixed, **request) as stream:
        second = await stream.get_final_response()
    assert [item.type for item in second.output] == ["message", "function_call"]
    last = await client.parse(**fixed, **following(second), text_format=Total)

    experience = await assert_one_experience(agent, sample, served)
    assert last.output_parsed == Total(total=14) and last.usage.total_tokens == len(experience.tokens)
    assert "total" in repr(served[-1][1].constraint) and not served[0][1].constraint
    assert text_of(experience.tokens).count("Be brief.") == 1


async def test_a_messages_episode_is_one_experience_across_a_crash(gateway, monkeypatch, messages_client):
    served, agent = scripted(monkeypatch), await gateway(**ROOMY)
    sample = await agent.open(ONE)
    client, messages = messages_client(sample).messages, [QUESTION]
    request = {"model": "any", "system": "Be brief.", "tools": [MESSAGES_ADD], "messages": messages}

    first = await client.create(**request, max_tokens=1000)
    assert first.stop_reason == "tool_use"
    assert [block.input for block in first.content] == [{"a": 2, "b": 3}, {"a": 4, "b": 5}]
    messages += [{"role": "assistant", "content": first.content}, results_of(first)]
    await crash(agent)
    counted = await client.count_tokens(**request)
    async with client.stream(**request, max_tokens=1000) as stream:
        second = await stream.get_final_message()
    assert counted.input_tokens == second.usage.input_tokens == len(served[1][1].prompt)
    messages += [{"role": "assistant", "content": second.content}, results_of(second)]
    last = await client.parse(**request, max_tokens=1000, output_format=Total)

    await assert_one_experience(agent, sample, served)
    assert (last.parsed_output, last.stop_reason) == (Total(total=14), "end_turn")


@pytest.mark.parametrize("stream", [False, True])
async def test_anthropics_tool_runner_continues_its_thread_across_a_crash(
    gateway, monkeypatch, messages_client, stream
):
    import anthropic

    served, agent = scripted(monkeypatch), await gateway(**ROOMY)
    sample = await agent.open(ONE)
    client, sent = messages_client(sample), []

    @anthropic.beta_async_tool
    async def add(a: int, b: int) -> str:
        """Add two numbers."""
        if a == 4:
            await crash(agent)
            raise ValueError("too hard")
        return str(a + b)

    async def note(request):
        sent.append(json.loads(request.content))

    client._client.event_hooks["request"].append(note)
    runner = client.beta.messages.tool_runner(
        **ASK, system="Be brief.", tools=[add], messages=[QUESTION], stream=stream
    )
    assert (await runner.until_done()).content[0].text == ANSWER

    experience = await assert_one_experience(agent, sample, served)
    assert [(body["thread"]["type"], "tools" in body) for body in (sent[0], sent[-1])] == [
        ("create", True),
        ("continue", False),
    ]
    assert "Error: ValueError('too hard')" in text_of(experience.tokens)


async def test_a_thread_keeps_its_system_prompt_and_tools_unless_they_are_sent_empty(
    gateway, monkeypatch, messages_client
):
    served, agent = scripted(monkeypatch, lambda _: "5"), await gateway()
    create = partial(messages_client(await agent.open(ONE)).beta.messages.create, **ASK, messages=[QUESTION])
    first = await create(system="Be brief.", tools=[MESSAGES_ADD], thread={"type": "create"})
    for fields in {}, {"system": "", "tools": []}:
        await create(thread={"type": "continue", "previous_message_id": first.id}, **fields)
        prompt = text_of(served[-1][1].prompt)
        assert ("Be brief." in prompt) == ("Add two numbers." in prompt) == (not fields)


async def test_results_that_come_in_another_order_reach_the_model_in_that_of_their_calls(gateway, monkeypatch):
    served, agent = scripted(monkeypatch), await gateway(**ROOMY)
    sample = await agent.open(ONE)
    create = partial(responses_client(agent, sample).create, model="any", tools=[RESPONSES_ADD])
    first = await create(input=[QUESTION])
    outputs = [output_of(call) for call in reversed(first.output)]
    second = await create(previous_response_id=first.id, input=outputs)
    await create(input=[QUESTION, *first.output, *outputs, *second.output, output_of(second.output[-1])])
    experience = await assert_one_experience(agent, sample, served)
    assert re.findall(r"<tool_response>(\d+)", text_of(experience.tokens)) == ["5", "9", "14"]


@pytest.mark.parametrize(("added", "experiences"), [({"exact": False}, 1), ({"exact": True}, 2)])
async def test_a_call_may_come_back_with_its_default_arguments(
    gateway, monkeypatch, messages_client, added, experiences
):
    scripted(monkeypatch)
    agent = await gateway(**ROOMY)
    sample = await agent.open(ONE)
    tool = MESSAGES_ADD | {"input_schema": {"type": "object", "properties": {"exact": {"default": False}, "a": True}}}
    create = partial(messages_client(sample).messages.create, **ASK, tools=[tool])
    first = await create(messages=[QUESTION])
    first.content[0].input |= added
    await create(messages=[QUESTION, {"role": "assistant", "content": first.content}, results_of(first)])
    await agent.reward(sample, 1)
    assert len((await agent.groups())[0].experiences) == experiences


async def test_a_thought_comes_apart_and_may_be_sent_back_or_left_out(gateway, tmp_path, messages_client):
    tokenizer = save_tokenizer(tmp_path / "tokenizer", source_of("qwen3_5_think"), eos="<|im_end|>")
    reply = "Maybe 6.\n</think>\n\n5"
    agent = await gateway(
        engine={"kind": "sim", "tokenizer": str(tmp_path / "tokenizer"), "args": {"replies": [reply]}}
    )
    by_items, by_blocks = [await agent.open({"id": "one", "n": 2}) for _ in range(2)]
    items, messages = [QUESTION], [QUESTION]
    for start in 0, 1, 0:
        response = await responses_client(agent, by_items).create(model="any", input=items)
        assert [item.content[0].text for item in response.output] == ["Maybe 6.", "5"]
        items += [*response.output[start:], QUESTION]
        async with messages_client(by_blocks).messages.stream(**ASK, messages=messages) as stream:
            message = await stream.get_final_message()
        thought, text = message.content
        assert (thought.thinking, text.text) == ("Maybe 6.", "5") and thought.signature
        assert 0 < message.usage.output_tokens_details.thinking_tokens < message.usage.output_tokens
        messages += [{"role": "assistant", "content": message.content[start:]}, QUESTION]
    await agent.reward(by_items, 1)
    await agent.reward(by_blocks, 1)

    experiences = (await agent.groups())[0].experiences
    sampled = [tokenizer.decode(each.response_ids[each.action_mask]) for each in experiences]
    assert sampled == [f"{reply}<|im_end|>" * 3] * 2


async def test_a_reply_that_is_cut_says_so_and_can_be_continued(gateway, monkeypatch, messages_client):
    served = scripted(monkeypatch, lambda prompt: " five. Bye" if prompt.endswith("It is") else "It is five.")
    agent = await gateway()
    sample = await agent.open(ONE)
    create = messages_client(sample).messages.create
    cut = await create(model="any", max_tokens=5, messages=[QUESTION])
    assert (cut.content[0].text, cut.stop_reason) == ("It is", "max_tokens")
    rest = await create(**ASK, messages=[QUESTION, {"role": "assistant", "content": "It is"}], stop_sequences=["."])
    assert (rest.content[0].text, rest.stop_reason, rest.stop_sequence) == (" five", "stop_sequence", ".")

    create = responses_client(agent, sample).create
    cut = await create(model="any", max_output_tokens=5, input=[QUESTION])
    assert (cut.output_text, cut.status, cut.incomplete_details.reason) == ("It is", "incomplete", "max_output_tokens")
    assert (await create(model="any", input=[QUESTION, *cut.output])).output_text == " five. Bye"
    # A finished message of the assistant's is another agent's answer, say, and a new turn follows it.
    anew = await create(
        model="any", input=[{"role": "user", "content": "?"}, {"role": "assistant", "content": "It is"}]
    )
    assert anew.output_text == "It is five." and len(served) == 5


async def test_each_client_gets_its_own_form_of_an_error(gateway, monkeypatch, messages_client):
    import anthropic

    scripted(monkeypatch, lambda _: "5")
    agent = await gateway(engine={"max_length": 200})
    sample = await agent.open(ONE)
    responses, messages = responses_client(agent, sample), messages_client(sample).beta.messages
    for fields, code, words in [
        ({"tools": [{"type": "web_search"}]}, "invalid_request", "'web_search'"),
        ({"tool_choice": {"type": "function", "name": "add"}}, "invalid_request", "'add', which is not among"),
        ({"previous_response_id": "resp_12"}, "previous_response_not_found", "no reply '12'"),
        ({"instructions": "a" * 200, "stream": True}, "context_length_exceeded", "200"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words) as raised:
            await responses.create(model="any", input="hi", **fields)
        assert raised.value.code == code
    for fields, words in [
        ({"container": "a"}, "`container`"),
        ({"tool_choice": {"type": "any"}}, "asks for a tool"),
        ({"thread": {"type": "continue", "previous_message_id": "msg_12"}}, "thread_not_found"),
        ({"system": "a" * 200, "stream": True}, "prompt is too long"),
    ]:
        with pytest.raises(anthropic.BadRequestError, match=words) as raised:
            await messages.create(**ASK, messages=[QUESTION], **fields)
        assert raised.value.body["error"]["type"] == "invalid_request_error"


async def test_each_client_sends_its_key_and_is_told_of_a_wrong_one(gateway, monkeypatch, messages_client):
    import anthropic

    monkeypatch.setenv(KEY_VARIABLE, "sesame")
    agent = await gateway()
    sample = await agent.open(ONE, headers={"Authorization": "Bearer sesame"})
    with pytest.raises(openai.AuthenticationError, check=lambda error: error.code == "invalid_api_key"):
        await agent.client(sample).responses.create(model="any", input="hi")
    with pytest.raises(anthropic.AuthenticationError) as raised:
        await messages_client(sample).messages.create(**ASK, messages=[QUESTION])
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "authentication_error")
    assert await agent.client(sample).with_options(api_key="sesame").responses.create(model="any", input="hi")
    assert await messages_client(sample).with_options(api_key="sesame").messages.create(**ASK, messages=[QUESTION])


@pytest.mark.usefixtures("quick_journals")
async def test_text_comes_while_it_is_sampled_and_a_later_error_is_raised(gateway, monkeypatch, messages_client):
    import anthropic

    seen = asyncio.Event()

    async def failing(engine, request, on_chunk):
        on_chunk(engine._reply(request)[:60])
        await seen.wait()
        seen.clear()
        raise RuntimeError("the engine broke")

    monkeypatch.setattr(SimEngine, "generate", failing)
    agent = await gateway()
    sample = await agent.open(ONE)
    async with asyncio.timeout(60):
        with pytest.raises(openai.APIError, match="the engine broke") as raised:
            async for event in await responses_client(agent, sample).create(model="any", input="hi", stream=True):
                if event.type == "response.output_text.delta":
                    seen.set()
        assert raised.value.code == "engine_error"
        with pytest.raises(anthropic.APIStatusError, match="the engine broke"):
            async with messages_client(sample).messages.stream(**ASK, messages=[QUESTION]) as stream:
                async for _ in stream.text_stream:
                    seen.set()
