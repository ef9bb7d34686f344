"""A tool episode in each API on a pretrained model through vLLM. With `-s`, it prints docs/agent-apis.md's figures."""

import json
import os
from unittest import mock

import numpy as np
import pytest

from tests.support.api_agents import (
    MESSAGES_ADD,
    NUMBERS,
    RESPONSES_ADD,
    output_of,
    results_of,
)

pytestmark = [pytest.mark.model, pytest.mark.vllm]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A model this small writes a good call only after some examples.
EXAMPLES = [(2, 5), (11, 4)]
# An open question gives a reply whose logprobs are far from 0.
ASKED, EXPLAIN = ({"role": "user", "content": text} for text in ("What is 17 + 26?", "Explain that to a child."))


def examples(call_and_result):
    return [
        message
        for a, b in EXAMPLES
        for message in (
            {"role": "user", "content": f"What is {a} + {b}?"},
            *call_and_result(f"call{a}", {"a": a, "b": b}, str(a + b)),
            {"role": "assistant", "content": f"It is {a + b}."},
        )
    ]


async def play_chat(client):
    def call_and_result(call_id, numbers, total):
        call = {"id": call_id, "type": "function", "function": {"name": "add", "arguments": json.dumps(numbers)}}
        return {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call_id, "content": total}

    add = {"type": "function", "function": {"name": "add", "description": "Add two numbers.", "parameters": NUMBERS}}
    messages, named = [*examples(call_and_result), ASKED], {"type": "function", "function": {"name": "add"}}
    request = {"model": "any", "messages": messages, "tools": [add]}
    first = (await client.chat.completions.create(**request, tool_choice=named)).choices[0].message
    for call in first.tool_calls[:1]:
        messages += [first, {"role": "tool", "tool_call_id": call.id, "content": "43"}, EXPLAIN]
    chunks = await client.chat.completions.create(**request, stream=True)
    return json.loads(call.function.arguments), [chunk.choices[0].delta.content async for chunk in chunks]


async def play_responses(client):
    def call_and_result(call_id, numbers, total):
        call = {"type": "function_call", "call_id": call_id, "name": "add", "arguments": json.dumps(numbers)}
        return call, {"type": "function_call_output", "call_id": call_id, "output": total}

    request, named = {"model": "any", "tools": [RESPONSES_ADD]}, {"type": "function", "name": "add"}
    first = await client.responses.create(**request, input=[*examples(call_and_result), ASKED], tool_choice=named)
    call = first.output[-1]
    following = {"previous_response_id": first.id, "input": [output_of(call), EXPLAIN]}
    events = await client.responses.create(**request, **following, stream=True)
    return json.loads(call.arguments), [e.delta async for e in events if e.type == "response.output_text.delta"]


async def play_messages(client):
    def call_and_result(call_id, numbers, total):
        use = {"type": "tool_use", "id": call_id, "name": "add", "input": numbers}
        result = {"type": "tool_result", "tool_use_id": call_id, "content": total}
        return {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}

    messages = [*examples(call_and_result), ASKED]
    request = {"model": "any", "max_tokens": 1000, "messages": messages, "tools": [MESSAGES_ADD]}
    first = await client.messages.create(**request, tool_choice={"type": "tool", "name": "add"})
    messages += [{"role": "assistant", "content": first.content}, results_of(first), EXPLAIN]
    async with client.messages.stream(**request) as stream:
        return first.content[-1].input, [text async for text in stream.text_stream]


@pytest.fixture
def own_environment():
    """The engine sets vLLM's variables in this process."""
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.usefixtures("own_environment")
async def test_an_episode_in_each_api_has_a_forward_passes_logprobs(gateway, messages_client):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tests.support.tiny import forward_logprobs

    # These fill the cache, since vLLM cannot download from a mirror of the Hub that does not list a repository's files.
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
        AutoTokenizer.from_pretrained(MODEL),
    )
    agent = await gateway(
        engine={"kind": "vllm", "model": MODEL, "max_length": 1024},
        sampling={"max_tokens": 40, "temperature": 0.7},
        runners={"count": 1},
        scheduler={"heartbeat": 300},
    )
    plays = {"chat": play_chat, "responses": play_responses, "messages": play_messages}
    for number, (api, play) in enumerate(plays.items()):
        sample = await agent.post("/samples", {"group": {"id": api}, "wait": 500})
        client = (
            messages_client(sample) if api == "messages" else agent.client(sample, _strict_response_validation=True)
        )
        numbers, deltas = await play(client)
        await agent.reward(sample, 1)

        (experience,) = (await agent.groups(number + 1))[number].experiences
        mask, deltas = experience.action_mask, list(filter(None, deltas))
        assert numbers == {"a": 17, "b": 26} and np.count_nonzero(np.diff(mask)) == 2
        assert "".join(deltas).strip() in tokenizer.decode(experience.response_ids[mask])
        reference = forward_logprobs(model, experience.tokens, experience.prompt_length, 0.7)
        difference = np.abs(reference - experience.logprobs)[mask].max()
        print(f"\n{api}: {mask.sum()} sampled tokens, off by at most {difference:.1e}, in {len(deltas)} deltas")
        assert difference < 1e-3 and reference[mask].min() < -0.5
