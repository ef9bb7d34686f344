"""When a batch closes, and what becomes of the rest of it."""

import asyncio

import pytest

from rollstream.errors import InputError, WaitTimeoutError
from rollstream.wire import codec
from rollstream.wire.journal import Closing
from tests.support.rig import tasks
from tests.support.waiting import eventually


async def test_callers_at_once_get_their_own_results(rig):
    started = await rig()
    statuses = await asyncio.gather(*(started.roll(tasks(size, n=2)) for size in (3, 4, 2)))
    assert [status.outcomes["delivered"] for status in statuses] == [3, 4, 2]
    assert [(await started.run.batch(status.id).wait(0)) for status in statuses] == statuses


async def test_an_unknown_batch_is_an_error(rig):
    batch = (await rig()).run.batch("nobody's")
    for action in (batch.wait, batch.cancel):
        with pytest.raises(InputError, match="no batch"):
            await action()


@pytest.mark.slow
async def test_a_wait_that_times_out_names_what_it_waits_for_and_loses_nothing(staged, stage):
    rig = await staged()
    batch = await rig.run.submit(stage.tasks("", "", "", "wait"))
    stream = batch.outcomes(timeout=100)
    assert {(await anext(stream)).task_id for _ in range(3)} == {"t0", "t1", "t2"}
    await eventually(lambda: all_up(rig))
    with pytest.raises(WaitTimeoutError, match="t3"):
        await batch.wait(timeout=0.01)

    assert len(await rig.delivered()) == 3
    stage.open()
    assert [outcome.task_id async for outcome in stream] == ["t3"]
    assert (await batch.wait(60)).outcomes["delivered"] == 4 and stage.events("t3") == ["start", "end"]


async def all_up(rig):
    actors = [p for p in await rig.store.registry.processes() if p.role in ("runner", "engine")]
    return actors and all(process.state == "up" for process in actors)


async def test_over_rollout_closes_after_its_grace_and_delivers_the_rest_late(staged, stage):
    rig = await staged()
    first = await rig.roll(stage.tasks("", "", "", "wait"), closing=Closing(at_least=3, grace=0.05))
    assert (first.outcomes["delivered"], first.pending, first.closed) == (3, 1, "enough tasks had finished")

    stage.open()
    await eventually(lambda: len_is(rig.delivered(), 4))
    await rig.roll(stage.tasks("", prefix="u"))
    steps = rig.run.reader().steps(60)
    assert len((await anext(steps)).groups) == 3
    assert sorted(group.task_id for group in (await anext(steps)).groups) == ["t3", "u0"]


async def len_is(awaitable, length):
    return len(await awaitable) == length


async def test_dead_tasks_do_not_count_toward_the_minimum(staged, stage):
    rig = await staged(scheduler={"retries": 0})
    batch = await rig.run.submit(stage.tasks("raise", "raise", "", "wait"), closing=Closing(at_least=2))
    stream = batch.outcomes(60)
    for _ in range(3):
        await anext(stream)
    await rig.roll(stage.tasks("", prefix="u"))
    assert (await batch.status()).closed is None


async def test_cancelled_stragglers_free_their_slots_and_keep_their_runner(staged, stage):
    rig = await staged(runners={"count": 1, "slots": 2})
    status = await rig.roll(stage.tasks("", "", *["wait"] * 9), closing=Closing(at_least=2, rest="cancel"))
    assert (status.outcomes["delivered"], status.outcomes["cancelled"], status.pending) == (2, 9, 0)
    assert (await rig.roll(stage.tasks("", "", prefix="u"))).outcomes["delivered"] == 2
    assert [str(actor.id) for actor in rig.live("runner")] == ["runner-0.1"]


async def test_a_deadline_closes_a_batch(staged, stage):
    status = await (await staged()).roll(stage.tasks("wait"), closing=Closing(deadline=0.05, rest="cancel"))
    assert (status.closed, status.outcomes["cancelled"]) == ("its deadline passed", 1)


@pytest.mark.parametrize("slice_size", [1, None])
async def test_partial_groups_hold_the_samples_that_had_finished(staged, stage, slice_size):
    rig = await staged(scheduler={"slice_size": slice_size})
    batch = stage.tasks(["", "wait", ""], "wait", n=3)
    handle = await rig.run.submit(batch, "b")
    await eventually(lambda: "end" in stage.events("t0", 0) and "end" in stage.events("t0", 2))
    await rig.store.batches.cancel("b", "enough", rest="partial")
    outcomes = {outcome.task_id: outcome async for outcome in handle.outcomes(60)}
    (group,) = await rig.delivered()

    assert group.partial and [experience.sample for experience in group.experiences] == [0, 2]
    assert outcomes["t0"].summary.metrics["sample"] == 1 and outcomes["t1"].outcome == "cancelled"
    assert stage.events("t0", 1) == ["start", "end"]


async def test_a_partial_group_leaves_out_a_failed_sample_and_does_not_retry_it(staged, stage):
    rig = await staged()
    handle = await rig.run.submit(stage.tasks(["", "raise", "wait"], n=3), "b")
    await eventually(lambda: "end" in stage.events("t0", 0) and "end" in stage.events("t0", 1))
    await rig.store.batches.cancel("b", "enough", rest="partial")
    (outcome,) = [outcome async for outcome in handle.outcomes(60)]
    (group,) = await rig.delivered()

    assert group.partial and [experience.sample for experience in group.experiences] == [0]
    assert outcome.summary.metrics["sample"] == 0 and stage.events("t0", 1) == ["start", "end"]


async def test_a_cancelled_straggler_that_will_not_stop_keeps_its_slot_until_it_does(staged, stage):
    rig = await staged(runners={"count": 1, "slots": 1})
    first = await rig.run.submit(stage.tasks("deaf"))
    await eventually(lambda: stage.events("t0"))
    runner = rig.live("runner")[0].target
    await first.cancel()
    second = await rig.run.submit(stage.tasks("", prefix="u"))
    await eventually(lambda: runner.report()["leases"] == 2)
    assert stage.events("u0") == []

    stage.open()
    assert (await second.wait(60)).outcomes["delivered"] == 1
    assert [group.task_id for group in await rig.delivered()] == ["u0"]


async def test_a_cancel_carries_its_reason_and_reaches_the_workflow(staged, stage):
    rig = await staged()
    batch = await rig.run.submit(stage.tasks("wait"))
    await eventually(lambda: stage.events("t0"))
    await batch.cancel("wrong prompts")
    assert [(o.outcome, o.reason) async for o in batch.outcomes(60)] == [("cancelled", "wrong prompts")]
    assert (await batch.wait(60)).closed == "wrong prompts"
    await eventually(lambda: stage.events("t0") == ["start", "end"])


async def test_evals_give_metrics_and_stay_out_of_the_training_stream(staged, stage):
    rig = await staged()
    status = await rig.roll(stage.tasks("", "", n=4), kind="eval")
    assert (status.outcomes["evaluated"], status.metrics["sample"]) == (2, 1.5) and await rig.delivered() == []


@pytest.mark.parametrize("closing", [{"at_least": 0}, {"grace": -1}, {"deadline": float("nan")}, {"rest": "drop"}])
def test_a_policy_that_makes_no_sense_is_refused(closing):
    with pytest.raises(InputError):
        Closing(**closing)


async def test_statuses_and_metrics_decode_no_group(rig, monkeypatch):
    started = await rig()
    batch = await started.run.submit(tasks(3, n=2))
    await batch.wait(60)
    monkeypatch.setattr(codec, "_groups", None)

    assert [outcome.summary.tokens async for outcome in batch.outcomes(60)] == [16, 16, 16]
    assert (await batch.status()).metrics["response_tokens"] == 8
    with pytest.raises(AttributeError):
        await started.delivered()
