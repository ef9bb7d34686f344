"""A scripted tool episode for the clients of the Responses and the Messages API to play."""

import json

from rollstream.engines.sim import SimEngine
from tests.support.crashes import kill_runners
from tests.support.scripted import CALL, assert_exact, script

QUESTION = {"role": "user", "content": "What are 2 + 3 and 4 + 5?"}
NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
RESPONSES_ADD = {"type": "function", "name": "add", "description": "Add two numbers.", "parameters": NUMBERS}
MESSAGES_ADD = {"name": "add", "description": "Add two numbers.", "input_schema": NUMBERS}
ANSWER = '{"total": 14}'


def three_turns(prompt, text="Now both."):
    """Reply with two calls, then with `text` and a third call, and then with `ANSWER`."""
    if "<tool_response>" not in prompt:
        return CALL + CALL.replace('"a":2,"b":3', '"a":4,"b":5')
    return ANSWER if "<tool_response>14" in prompt else text + CALL.replace('"a":2,"b":3', '"a":5,"b":9')


def scripted(monkeypatch, reply_to=three_turns):
    """Like `script`, on an engine that also takes constraints. Each reply must keep to its own by itself."""
    monkeypatch.setattr(SimEngine, "capabilities", SimEngine.capabilities | {"constraint", "grammar"})
    return script(monkeypatch, reply_to)


def output_of(call):
    """Return the item that answers a call of `add` in the Responses API."""
    total = sum(json.loads(call.arguments).values())
    return {"type": "function_call_output", "call_id": call.call_id, "output": str(total)}


def results_of(message):
    """Return the message that answers a reply's calls of `add` in the Messages API."""
    uses = [block for block in message.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": use.id, "content": str(sum(use.input.values()))} for use in uses]
    return {"role": "user", "content": results}


async def crash(agent):
    """Kill the gateway and the runners, and start another gateway at the same address."""
    await agent.rig.kill_service("gateway")
    await kill_runners(agent.rig)
    await agent.start_gateway()


async def assert_one_experience(agent, sample, served, turns=3):
    """End a sample, and return its only experience, which has exactly the tokens of these many replies."""
    await agent.reward(sample, 1)
    (experience,) = (await agent.groups())[0].experiences
    assert len(served) == turns
    assert_exact([experience], served)
    return experience
