"""The gateway on a real model."""

import json

import numpy as np
import pytest

pytestmark = pytest.mark.model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
ADD = {"type": "function", "function": {"name": "add", "description": "Add two numbers.", "parameters": NUMBERS}}


def example_episode(a, b):
    """Return the messages of a worked tool call. A model this small writes a good call only after some examples."""
    call = {"id": f"call{a}", "type": "function", "function": {"name": "add", "arguments": f'{{"a": {a}, "b": {b}}}'}}
    return [
        {"role": "user", "content": f"What is {a} + {b}?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": str(a + b)},
        {"role": "assistant", "content": f"It is {a + b}."},
    ]


async def test_a_streamed_tool_episode_has_the_engines_tokens_and_a_forward_passes_logprobs(gateway, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from tests.support.tiny import forward_logprobs

    agent = await gateway(
        engine={"kind": "transformers", "model": MODEL},
        sampling={"max_tokens": 40},
        runners={"count": 1},
        scheduler={"heartbeat": 300},
    )
    sample = await agent.post("/samples", {"group": {"id": "sum"}, "wait": 500})
    (host,) = agent.rig.live("engine")
    engine, sampled = host.target._engine, []
    generate = engine.generate

    async def spy(request, on_chunk=None):
        sampled.append((request.prompt, completion := await generate(request, on_chunk)))
        return completion

    monkeypatch.setattr(engine, "generate", spy)
    client = agent.client(sample)
    messages = [*example_episode(2, 5), *example_episode(11, 4), {"role": "user", "content": "What is 17 + 26?"}]

    async def turn(choice):
        request = {"model": sample["model"], "messages": messages, "tools": [ADD], "tool_choice": choice}
        async with client.chat.completions.stream(**request) as stream:
            return (await stream.until_done()).current_completion_snapshot.choices[0].message

    first = await turn({"type": "function", "function": {"name": "add"}})
    (call,) = first.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 17, "b": 26})
    messages += [first, {"role": "tool", "tool_call_id": call.id, "content": "43"}]
    # An open question gives a reply whose logprobs are far from 0.
    messages.append({"role": "user", "content": "Explain that to a child."})
    last = await turn("auto")
    await agent.reward(sample, float("43" in last.content))

    (experience,) = (await agent.groups())[0].experiences
    mask = experience.action_mask
    assert len(sampled) == 2 and not mask.all()
    assert np.array_equal(experience.response_ids[mask], np.concatenate([done.ids for _, done in sampled]))
    assert np.array_equal(experience.tokens, np.concatenate([sampled[1][0], sampled[1][1].ids]))
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    reference = forward_logprobs(model, experience.tokens, experience.prompt_length)
    difference = np.abs(reference - experience.logprobs)[mask].max()
    print(repr(AutoTokenizer.from_pretrained(MODEL).decode(experience.response_ids)))
    print(
        f"{mask.sum()} sampled tokens, lowest logprob {experience.logprobs.min():.2f}, off by at most {difference:.1e}"
    )
    assert difference < 1e-3 and reference[mask].min() < -1
