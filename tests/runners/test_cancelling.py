"""Work that can no longer join any step is cancelled, in the engine too."""

import asyncio

import pytest

from rollstream.engines.sim import SimEngine
from rollstream.store.keys import Key
from rollstream.wire import Task
from tests.support.crashes import saved
from tests.support.waiting import eventually

FORTY_TURNS = """
GO = asyncio.Event()

async def flow(task, ctx):
    RUNS[task.id] += 1
    if task.data.get("wait"):
        await GO.wait()
    chat = ctx.chat(task.messages)
    for turn in range(task.data.get("turns", 1)):
        await chat.generate()
        chat.add("user", "go on")
    return chat.experience(1.0)
"""


@pytest.fixture
def long_calls(monkeypatch):
    """Hold the sixth call of the task `long` in the engine. Returns how each of its calls has ended."""
    calls, generate = [], SimEngine.generate

    async def hold(engine, request, on_chunk=None):
        if b"long" in request.prompt.astype("uint8").tobytes():
            calls.append("answered")
            if len(calls) == 6:
                calls[-1] = "running"
                try:
                    await asyncio.Future()
                finally:
                    calls[5] = "aborted"
        return await generate(engine, request, on_chunk)

    monkeypatch.setattr(SimEngine, "generate", hold)
    return calls


async def start_long_task(run, long_calls):
    batch = await run.rig.run.submit([Task(id="long", prompt="long", data={"turns": 40})])
    await eventually(lambda: len(long_calls) == 6)
    await saved(run.rig)
    return batch


async def test_a_task_is_cancelled_as_soon_as_it_is_too_stale_and_no_sooner(crashing, long_calls):
    run = await crashing(FORTY_TURNS, training={"groups_per_step": 1, "max_staleness": 1, "stragglers": "drop"})
    long = await start_long_task(run, long_calls)
    await run.rig.roll([Task(id="first", prompt="short")])
    await run.rig.run.publish_weights(None, step=1, in_flight=True)
    assert (await long.status()).pending == 1 and long_calls[-1] == "running"

    await run.rig.roll([Task(id="second", prompt="short")])
    (outcome,) = [each async for each in long.outcomes(120)]
    assert outcome.outcome == "stale"
    assert outcome.reason == "made by the weights of step 0, too old for step 3, and cancelled"
    await eventually(lambda: long_calls == ["answered"] * 5 + ["aborted"])
    client = run.rig.store.client
    assert not await client.call("EXISTS", client.key(Key.EPISODES), client.key(Key.EPISODE_STEPS))


async def test_after_a_trainers_restore_a_waited_for_task_is_generated_again_at_once(crashing, long_calls):
    run = await crashing(FORTY_TURNS, training={"groups_per_step": 1, "max_staleness": 0})
    await run.rig.roll([Task(id="first", prompt="short")])
    await run.rig.run.publish_weights(None, step=1)
    batch = await run.rig.run.submit([Task(id="long", prompt="long", data={"turns": 40, "wait": True})])
    await eventually(lambda: run.user.RUNS["long"])
    await run.rig.run.publish_weights(None, step=0)
    run.user.GO.set()

    async def is_queued_again():
        return (await run.rig.store.ledger()).queued == 1 and "running" not in long_calls

    # The task is cancelled at the first write of its journal, which may come before the call that is held.
    await eventually(is_queued_again)
    assert len(long_calls) <= 6
    long_calls += ["never made"] * (6 - len(long_calls))

    version = (await run.rig.run.publish_weights(None, step=1)).version
    assert (await batch.wait(timeout=120)).outcomes["delivered"] == 1
    (experience,) = (await run.rig.delivered())[-1].experiences
    assert run.user.RUNS["long"] == 2 and {span[2] for span in experience.spans} == {version}


async def test_a_failure_with_no_retry_left_stops_the_other_samples(staged, stage):
    started = await staged(scheduler={"retries": 0})
    assert (await started.roll(stage.tasks(["wait", "raise"], n=2))).outcomes["dead"] == 1
    assert stage.events("t0", 0) == ["start", "end"]
