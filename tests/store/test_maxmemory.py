"""A trainer's loop runs to its end on a Redis that is past its `maxmemory` throughout."""

import asyncio

import pytest

from rollstream.client.connect import connect_async
from rollstream.errors import StoreFullError
from rollstream.pipeline.scoring.scorer import run_scorer
from tests.support.command import write_jsonl
from tests.support.rig import tasks
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def full(own_redis):
    """The URL of a Redis in which nothing that a run frees makes room."""
    with own_redis.client() as client:
        client.config_set("appendfsync", "no")
        client.config_set("maxmemory", 1)
    return own_redis.url


def rows(path, count):
    return {"path": str(write_jsonl(path, [{"prompt": f"question {i}"} for i in range(count)])), "batch_size": 2}


async def train(started, each_step=None):
    """Run a trainer's usual loop, as a client of its own. Returns each step's groups."""
    steps = []
    async with connect_async(started.config) as run:
        reader = run.reader("trainer")
        async for step in reader.steps(timeout=120):
            steps.append(step.groups)
            await run.publish_weights(None, step=step.number, timeout=120)
            await reader.state_dict()
            await step.ack()
            if each_step:
                await each_step(step)
    return steps


async def test_the_feeder_submits_only_what_the_trainer_awaits(rig, full, tmp_path):
    training = {"groups_per_step": 4, "max_staleness": 2}
    started = await rig(redis=full, tasks=rows(tmp_path / "tasks.jsonl", 12), training=training)

    async def nothing_more_is_submitted(step):
        assert (await started.store.ledger()).submitted == 4 * step.number

    steps = await train(started, nothing_more_is_submitted)
    assert sorted(int(group.task_id) for groups in steps for group in groups) == list(range(12))


async def test_scorers_go_on_and_leave_no_job_behind(rig, full, own_redis, tmp_path, caplog):
    (tmp_path / "mine.py").write_text("def grade(response, task):\n    return int(task.id)\n")
    reward = {"use": "mine.py:grade", "where": "scorer"}
    started = await rig(redis=full, tasks=rows(tmp_path / "t.jsonl", 4), reward=reward, training={"groups_per_step": 2})
    await started.start_service("scorer", run_scorer)

    steps = await train(started)
    assert sorted(group.experiences[0].reward for groups in steps for group in groups) == [0, 1, 2, 3]
    with own_redis.client() as client:
        await eventually(lambda: not client.keys("rq:job:*"))
    assert "maxmemory'" not in caplog.text


async def test_a_publication_that_waits_for_an_eval_gets_it(rig, full, tmp_path):
    started = await rig(
        redis=full,
        tasks=rows(tmp_path / "tasks.jsonl", 8),
        eval={"tasks": rows(tmp_path / "held_out.jsonl", 2), "every": 1, "at_start": False},
        training={"groups_per_step": 2},
    )
    assert len(await train(started)) == 4
    assert [evaluation.version for evaluation in await started.run.evaluations(wait=True)] == [1, 2, 3, 4]


async def test_a_scripts_batch_is_refused_unless_the_trainer_awaits_it_or_it_is_a_repeat(rig, full):
    started = await rig(redis=full, training={"groups_per_step": 2})
    async with connect_async(started.config) as run:
        with pytest.raises(StoreFullError, match="out of memory"):
            await run.submit(tasks(2), "first")
        reading = asyncio.ensure_future(anext(run.reader("trainer").steps(timeout=120)))
        await eventually(lambda: started.store.client.counter("awaited"))
        await run.submit(tasks(2), "first")
        assert len((await reading).groups) == 2
        await run.submit(tasks(2), "first")
        with pytest.raises(StoreFullError, match="out of memory"):
            await run.submit(tasks(2), "second")
