"""`pipeline.max_bytes` counts all that a run has in Redis, and still never holds back the step that is awaited."""

import asyncio
import re

import pytest

from rollstream.monitoring.status import status
from rollstream.pipeline import archiver, worker
from tests.support.rig import tasks
from tests.support.waiting import eventually

GROUP, LIMIT = 100_000, 800_000
CODE = """
import asyncio, pathlib, numpy as np
here = pathlib.Path(__file__).parent
async def solve(task, ctx):
    with open(here / "started", "a") as file:
        print(task.id, file=file)
    chat = ctx.chat(task.messages)
    await chat.generate()
    return chat.experience(reward=1.0, info={"extra": np.zeros(task.data.get("bytes", 100_000), np.uint8)})
async def branching(task, ctx):
    import rollstream as rs
    prompts = [np.append(np.arange(end), -1) for end in range(100, 5000, 100)]
    return [rs.Experience(prompt_ids=ids, response_ids=[7], logprobs=[0], reward=1) for ids in prompts]
async def slow(group):
    with open(here / "entered", "a") as file:
        print(group.task_id, file=file)
    while not (here / "go").exists():
        await asyncio.sleep(0.01)
    return group
async def broken(group):
    if not (here / "go").exists():
        raise ValueError("broken")
    return group
"""


@pytest.fixture
def start(rig, tmp_path):
    (tmp_path / "mine.py").write_text(CODE)

    def start(operator, max_bytes=LIMIT, **given):
        pipeline = {"max_bytes": max_bytes, "operators": [f"mine.py:{operator}"]}
        small = {"runners": {"count": 1, "slots": 2}, "scheduler": {"pause_after_dead": None}}
        return rig(pipeline=pipeline, **{"workflow": "mine.py:solve"} | small | given)

    return start


def lines(path):
    return path.read_text().split() if path.exists() else []


async def paused(rig):
    async def look():
        ledger = await rig.store.ledger()
        return ledger.held and not ledger.running and ledger

    return await eventually(look)


async def used(rig):
    sizes = [await rig.store.client.call("MEMORY USAGE", key, "SAMPLES", 0) for key in await rig.store.client.keys()]
    return sum(filter(None, sizes))


async def test_results_that_wait_for_an_operator_pause_admission(start, tmp_path):
    rig = await start("slow")
    batch = await rig.run.submit(tasks(40))
    ledger = await paused(rig)
    assert ledger.held == "pipeline" and LIMIT - ledger.other_bytes <= ledger.bytes <= await used(rig) < 2 * LIMIT

    async def explained():
        return re.match(r"paused: .* operators have \d+ groups to finish", (await status(rig.store))["waiting_for"])

    await eventually(explained)
    (tmp_path / "go").touch()
    assert (await batch.wait(timeout=60)).outcomes["delivered"] == 40


async def test_evals_pause_while_the_pipeline_is_gone(start):
    rig = await start("slow")
    await rig.kill_service("pipeline")
    await rig.run.submit(tasks(40), kind="eval")
    assert (await paused(rig)).queued > 20


async def test_evals_do_not_wait_for_a_trainer_that_holds_the_memory(start, tmp_path):
    (tmp_path / "go").touch()
    rig = await start("slow", training={"groups_per_step": 2})
    await rig.run.submit(tasks(40))
    await paused(rig)
    assert (await rig.roll(tasks(3), kind="eval")).outcomes["evaluated"] == 3


async def test_dead_groups_keep_samples_in_half_of_the_room_and_all_can_be_retried(start, tmp_path):
    rig = await start("broken", training={"groups_per_step": 10})
    await rig.roll(tasks(10))
    kept, rest = divmod((await rig.store.ledger()).bytes, GROUP)
    assert kept == 3 and rest and await used(rig) < LIMIT

    (tmp_path / "go").touch()
    await rig.store.batches.retry([dead.seq for dead in await rig.store.batches.dead()])
    assert len((await anext(rig.run.reader().steps(timeout=60))).groups) == 10
    assert len(lines(tmp_path / "started")) == 20 - kept


@pytest.mark.parametrize("training", [None, {"groups_per_step": 4}])
async def test_queued_tasks_count_and_a_queue_past_the_limit_still_drains(start, tmp_path, monkeypatch, training):
    monkeypatch.setattr(archiver, "_MEASURE_INTERVAL", 0)
    rig = await start("slow", training=training)
    await rig.run.scale(0)
    await eventually(lambda: not rig.live("runner"))
    await rig.run.submit(tasks(12, data={"text": "x" * GROUP}))
    await rig.run.end_of_data()
    await rig.history.flush(60)

    async def measured():
        return (await rig.store.ledger()).other_bytes > 12 * GROUP

    await eventually(measured)
    await rig.run.scale(1)
    (tmp_path / "go").touch()
    assert len([group async for group in rig.run.reader().groups(timeout=60)]) == 12


async def entered_once_claimed(rig, tmp_path, claimed, at_least):
    """Return the tasks that have reached the operator, once the worker has had the chance to start all."""

    async def all_claimed():
        pending = await rig.store.client.call("XPENDING", rig.store.client.key("results"), "pipeline")
        return pending["pending"] == claimed and len(lines(tmp_path / "entered")) >= at_least

    await eventually(all_claimed)
    await asyncio.gather(*(rig.store.ledger() for _ in range(20)))
    return lines(tmp_path / "entered")


async def test_a_worker_bounds_its_groups_by_bytes_and_takes_a_larger_one_beside_them(start, tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "MAX_BYTES", 2.5 * GROUP)
    rig = await start("slow", max_bytes=1 << 30)
    batch = tasks(8)
    for task in batch[:2]:
        task.data = {"bytes": 3 * GROUP}
    submitted = await rig.run.submit(batch)

    entered = await entered_once_claimed(rig, tmp_path, claimed=8, at_least=4)
    assert len(entered) == 4 and len({"q0", "q1"} & set(entered)) == 1
    (tmp_path / "go").touch()
    assert (await submitted.wait(timeout=60)).outcomes["delivered"] == 8


async def test_a_worker_bounds_the_arrays_that_decoding_copies(start, tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "MAX_BYTES", 7 * GROUP)
    rig = await start("slow", max_bytes=1 << 30, workflow="mine.py:branching")
    submitted = await rig.run.submit(tasks(6))
    assert len(await entered_once_claimed(rig, tmp_path, claimed=6, at_least=2)) == 2
    assert (await rig.store.ledger()).bytes < 2 * GROUP
    (tmp_path / "go").touch()
    assert (await submitted.wait(timeout=60)).outcomes["delivered"] == 6
