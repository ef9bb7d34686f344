"""An outside agent's sample keeps its turns in the same journal as any other."""

import asyncio

import pytest

from rollstream.engines.sim import SimEngine
from rollstream.store.keys import Key
from tests.support.crashes import journals, kill_runners, recovery, saved
from tests.support.scripted import assert_exact, script
from tests.support.waiting import eventually

ONE = {"id": "one"}
pytestmark = pytest.mark.usefixtures("quick_journals")


async def test_a_reply_in_progress_goes_on_after_its_runners_death(gateway, monkeypatch):
    offsets, generate = [], SimEngine.generate

    async def stalling(engine, request, on_chunk):
        offsets.append(request.offset)
        if len(offsets) != 2:
            return await generate(engine, request, on_chunk)
        on_chunk(engine._reply(request)[:60])
        await asyncio.Future()

    monkeypatch.setattr(SimEngine, "generate", stalling)
    agent = await gateway()
    sample = await agent.open(ONE)
    second = asyncio.create_task(agent.say(sample, "a", await agent.say(sample, "a"), "b"))
    await eventually(lambda: [journal.progress for journal in journals(agent.rig)] == [100 + 1 + 60])
    await saved(agent.rig)
    client = agent.rig.store.client
    assert not [field for field in await client.call("HKEYS", client.key(Key.OUTSIDE_CALLS)) if b":turn:" in field]
    await kill_runners(agent.rig)
    text = await second
    await agent.reward(sample, 1)

    (experience,) = (await agent.groups())[0].experiences
    assert offsets == [0, 0, 60] and experience.response == text and experience.action_mask.sum() == 200
    assert recovery([experience]) == {"tokens_resumed": 160}
    assert (await agent.rig.store.ledger()).journal_bytes == 0


@pytest.mark.parametrize("crash", [False, True])
async def test_of_two_branches_the_one_that_overflows_ends_as_length(gateway, monkeypatch, crash):
    script(monkeypatch, lambda prompt: "older" if "left" in prompt else "newer")
    agent = await gateway(engine={"max_length": 200})
    sample = await agent.open(ONE)
    await agent.say(sample, "left")
    await agent.say(sample, "right")
    await agent.say(sample, "left", "older", "c" * 200, expect=400)
    if crash:
        await kill_runners(agent.rig)
    await agent.reward(sample, 0)
    (group,) = await agent.groups()
    assert {one.response: one.finish_reason for one in group.experiences} == {"older": "length", "newer": "stop"}


async def test_a_rewarded_sample_keeps_its_turns_when_its_attempt_then_fails(gateway, monkeypatch, tmp_path):
    (tmp_path / "grade.py").write_text(
        "import asyncio\nCALLS = []\n"
        "async def grade(response, task):\n"
        "    CALLS.append(None)\n"
        "    if len(CALLS) == 1:\n"
        "        await asyncio.Future()\n"
        "    return 0.5\n"
    )
    served = script(monkeypatch, lambda _: "hello")
    agent = await gateway(reward="grade.py:grade", scheduler={"timeout": 2})
    sample = await agent.open(ONE)
    await agent.say(sample, "a")
    await agent.reward(sample, None)
    (group,) = await agent.groups()
    assert [one.reward for one in group.experiences] == [0.5]
    assert_exact(group.experiences, served)


async def test_a_reply_is_continued_by_its_id_after_crashes_and_only_in_its_own_sample(gateway, monkeypatch):
    served, agent = script(monkeypatch, lambda _: "hello"), await gateway()
    sample, other = await agent.open(ONE), await agent.open({"id": "other"})
    request = {"model": "any", "instructions": "Be brief.", "input": "a"}
    request["previous_response_id"] = (await agent.post(sample["base_url"] + "/responses", request))["id"]
    counted = {"model": "any", "messages": [{"role": "user", "content": "c" * 100_000}]}
    assert (await agent.post(sample["base_url"] + "/messages/count_tokens", counted))["input_tokens"] > 100_000
    await kill_runners(agent.rig)
    await agent.rig.kill_service("gateway")
    await agent.start_gateway()

    await agent.post(sample["base_url"] + "/responses", request)
    foreign = await agent.post(other["base_url"] + "/responses", request, 400)
    assert foreign["code"] == "previous_response_not_found"
    assert "3 rewards for 2 turns" in (await agent.reward(sample, [0, 0, 1], expect=400))["message"]
    await agent.reward(sample, 1)
    (experience,) = (await agent.groups())[0].experiences
    assert experience.finish_reason == "stop"
    assert_exact([experience], served)
