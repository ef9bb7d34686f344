"""Admission pauses when a run's first tasks all die of one cause, and nobody is left waiting."""

import asyncio

import pytest

from rollstream import Task
from rollstream.cli.display.pace import Pace
from rollstream.cli.display.summary import summary
from rollstream.cli.display.tracking import track
from rollstream.errors import RollstreamError
from rollstream.stack.stack import Stack, open_stack
from rollstream.wire.failure import Failure
from tests.support.command import write_jsonl
from tests.support.rig import tasks
from tests.support.waiting import eventually

SMALL = {"runners": {"count": 1, "slots": 2}, "scheduler": {"retries": 0, "pause_after_dead": 4}}
NEEDS_FIX = """
from pathlib import Path

async def solve(task, ctx):
    Path(__file__).with_name("fix").stat()
    chat = ctx.chat(task.messages)
    await chat.generate()
    return chat.experience()
"""


def failing(count):
    return [
        Task(id=f"bad{i}", prompt="?", data={"fail": f"redis://me:hush@box has no {'x' * i}"}) for i in range(count)
    ]


async def halted(started):
    async def check():
        current = await started.run.status()
        return current["breaker"] and not current["breaker"]["in_flight"] and current

    return await eventually(check)


async def test_every_wait_ends_with_the_cause_and_the_queue_is_kept(rig, workflow, caplog):
    started = await rig(workflow=workflow, training={"groups_per_step": 2}, **SMALL)
    batch = await started.run.submit(failing(60))
    current = await halted(started)
    assert (current["state"], current["held"]) == ("paused", "dead")
    assert current["queued"] == 60 - current["outcomes"]["dead"] > 40
    assert "of one cause: ValueError: redis://me:***@box has no" in current["waiting_for"]
    assert "hush" not in str(current["breaker"])
    await eventually(lambda: "admission is paused: no task has succeeded" in caplog.text)

    async def first_step():
        return await anext(started.run.reader("trainer").steps())

    async def all_outcomes():
        return [outcome async for outcome in batch.outcomes()]

    for error in await asyncio.gather(batch.wait(), first_step(), all_outcomes(), return_exceptions=True):
        assert type(error) is RollstreamError and "ValueError: redis://" in str(error) and "dead retry" in str(error)
    assert (await started.roll(tasks(2), kind="eval")).outcomes["evaluated"] == 2

    pace = Pace(await started.store.ledger())
    await track(started.store, pace, lambda: pytest.fail("the run is not done"))
    text = await summary(started.store, started.history, pace, started.config, ["run.yaml"])
    assert f"{current['queued']} pending" in text and "Stopped      no task has succeeded" in text


async def test_a_takeover_keeps_the_pause_and_a_retry_after_the_fix_ends_it(rig, tmp_path):
    (tmp_path / "flow.py").write_text(NEEDS_FIX)
    started = await rig(workflow="flow.py:solve", **SMALL)
    batch = await started.run.submit(tasks(40))
    before = await halted(started)

    await started.kill_service("scheduler")
    await started.scheduler.step_down(kill_actors=False)
    second = await started.start_scheduler("second")
    await eventually(lambda: second.leader and any(load.accepting for load in second.leader.assigner.loads.values()))
    assert (await started.roll(tasks(1), kind="eval")).outcomes["dead"] == 1
    assert (await halted(started))["queued"] == before["queued"]

    (tmp_path / "fix").touch()
    await started.store.batches.retry([dead.seq for dead in await started.store.batches.dead()])
    assert (await batch.wait(timeout=120)).outcomes["delivered"] == 40


async def test_bad_rows_that_overtake_a_slow_good_one_pause_only_until_it_succeeds(staged, stage):
    started = await staged(**SMALL)
    batch = await started.run.submit(stage.tasks("wait", *["refuse"] * 40, ""))

    async def only_the_good_one_is_left():
        return "resumes if any of the 1 task in flight" in (await started.run.status())["waiting_for"]

    await eventually(only_the_good_one_is_left)
    with pytest.raises(TimeoutError):
        await batch.wait(timeout=0)
    stage.open()
    outcomes = (await batch.wait(timeout=120)).outcomes
    assert (outcomes["delivered"], outcomes["dead"]) == (2, 40)


async def test_new_work_for_a_run_with_none_left_is_tried(rig, workflow):
    started = await rig(workflow=workflow, **SMALL)
    assert (await started.roll(failing(4))).outcomes["dead"] == 4
    assert (await started.roll(tasks(3))).outcomes["delivered"] == 3


async def test_the_feeder_does_not_end_the_pause_by_replacing_the_dead(rig, workflow, tmp_path):
    path = write_jsonl(tmp_path / "bad.jsonl", [{"prompt": "?", "fail": "no box"}] * 50)
    started = await rig(workflow=workflow, tasks=path, steps=1, training={"groups_per_step": 1}, **SMALL)
    current = await halted(started)
    assert (current["outcomes"]["dead"], current["queued"]) == (4, 1)


async def test_a_start_of_the_stack_ends_the_pause(rig, tmp_path, monkeypatch):
    (tmp_path / "flow.py").write_text(NEEDS_FIX)
    started = await rig(workflow="flow.py:solve", **SMALL)
    batch = await started.run.submit(tasks(40))
    queued = (await halted(started))["queued"]
    (tmp_path / "fix").touch()
    # The rig's services stand in for the stack's processes.
    monkeypatch.setattr(Stack, "_add", lambda *_, **__: None)
    async with open_stack(started.config.model_copy(update={"ray": "auto"})) as stack, stack.services():
        assert (await batch.wait(timeout=120)).outcomes["delivered"] == queued


def raised(line, exception):
    return (
        f'Traceback (most recent call last):\n  File "flow.py", line {line}, in solve\n    code()\n{exception}: why\n'
    )


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        (Failure("the prompt has 900 tokens"), Failure("the prompt has 12000 tokens"), True),
        (Failure("the task's reference 'a' is bad"), Failure("the task's reference \"f'(x)\" is bad"), True),
        (Failure("OSError: no cat", raised(3, "OSError")), Failure("OSError: no dog", raised(3, "OSError")), True),
        (Failure("OSError: no cat", raised(3, "OSError")), Failure("OSError: no dog", raised(9, "OSError")), False),
        (Failure("OSError: no cat", raised(3, "OSError")), Failure("KeyError: cat", raised(3, "KeyError")), False),
        (Failure("timed out after 5 s"), Failure("the prompt has 5 tokens"), False),
    ],
)
async def test_what_counts_as_one_cause(open_store, first, second, same):
    store = await open_store(scheduler={"pause_after_dead": 2})
    await store.batches.submit("b", tasks(3))
    epoch = await store.leases.lead("me", 600)
    seen = (await store.leases.admit(epoch, {}, 2, 1)).seen
    await store.leases.dead_letter(epoch, [(1, first), (2, second)])
    assert bool((await store.ledger()).breaker) == same
    if same:
        assert not (await store.leases.admit(epoch, seen, 1, 1)).tasks
        await store.batches.reset_breaker()
    assert len((await store.leases.admit(epoch, seen, 1, 1)).tasks) == 1
