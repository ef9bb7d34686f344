"""Attempts on a runner: slices, deadlines and retries."""

import asyncio

import pytest

from rollstream.runners import sample
from tests.support.rig import tasks
from tests.support.waiting import eventually


def counts(status):
    return {name: count for name, count in status.outcomes.items() if count}


async def test_a_task_that_never_returns_is_cancelled_retried_and_then_dead_by_name(staged, stage):
    rig = await staged(scheduler={"timeout": 0.3, "retries": 1})
    await rig.roll(stage.tasks("wait"))
    (dead,) = await rig.store.batches.dead()

    assert dead.task_id == "t0" and dead.reason == "timed out after 0.3 s (2 attempts)"
    assert "staged_workflow.py" in dead.traceback
    assert stage.events("t0") == ["start", "end", "start", "end"]


@pytest.mark.slow
async def test_two_slots_come_free_when_one_task_hangs_and_one_raises(staged, stage):
    rig = await staged(runners={"count": 1, "slots": 2}, scheduler={"timeout": 1, "retries": 0})
    assert counts(await rig.roll(stage.tasks("wait", "raise", *[""] * 6))) == {"dead": 2, "delivered": 6}


@pytest.mark.slow
async def test_a_timed_out_attempt_is_aborted_in_the_engine_before_its_retry(rig):
    started = await rig(engine={"args": {"latency": 600}}, scheduler={"timeout": 0.3, "retries": 2})
    (actor,) = await eventually(lambda: started.live("engine"))
    await actor.remote.start()
    engine, at_once = actor.target._engine, []
    generate = engine.generate

    async def counted(request, on_chunk):
        at_once.append(actor.target.report()["requests"])
        return await generate(request)

    engine.generate = counted
    assert counts(await started.roll(tasks(1))) == {"dead": 1}
    assert at_once == [1, 1, 1] and actor.target.report()["requests"] == 0


async def test_failures_are_dead_with_their_tracebacks_and_never_a_reward(staged, stage):
    rig = await staged()
    status = await rig.roll(stage.tasks("", "raise", "sys.exit", "refuse"))
    dead = {dead.task_id: dead for dead in await rig.store.batches.dead()}

    assert counts(status) == {"delivered": 1, "dead": 3} and status.metrics["reward"] == 1
    assert dead["t1"].reason == "ValueError: planned failure (3 attempts)" and "in act" in dead["t1"].traceback
    assert [stage.events(task).count("start") for task in ("t1", "t2", "t3")] == [3, 3, 1]


async def test_samples_that_finished_survive_their_slices_retry(staged, stage):
    rig = await staged()
    await rig.roll(stage.tasks(["", "raise once", ""], n=3))
    (group,) = await rig.delivered()

    assert [experience.sample for experience in group.experiences] == [0, 1, 2]
    assert [stage.events("t0", number).count("start") for number in range(3)] == [1, 2, 1]


@pytest.mark.parametrize("slice_size", [1, 2, None])
async def test_slicing_changes_neither_samples_nor_metrics(staged, stage, slice_size):
    rig = await staged(scheduler={"slice_size": slice_size})
    batch = stage.tasks("", n=4, turns=3) + stage.tasks("", n=8, prefix="u", turns=1)
    handle = await rig.run.submit(batch, "b")
    outcomes = {outcome.task_id: outcome async for outcome in handle.outcomes(timeout=60)}
    groups = {group.task_id: group for group in await rig.delivered()}

    assert [(e.sample, e.turn) for e in groups["t0"].experiences] == [(s, t) for s in range(4) for t in range(3)]
    assert [outcomes[task].summary.metrics["sample"] for task in ("t0", "u0")] == [1.5, 3.5]
    metrics = (await handle.status()).metrics
    assert (metrics["sample"], metrics["turn"], metrics["count:sum"]) == (2.5, 0.5, 20)


async def test_slices_of_any_remainder_make_one_outcome_and_one_whole_group_a_task(staged, stage):
    rig = await staged(scheduler={"slice_size": 2})
    batch = [task for n in (8, 5, 1) for task in stage.tasks("", "", n=n, prefix=f"n{n}-")]
    assert counts(await rig.roll(batch)) == {"delivered": 6}
    samples = {group.task_id: [e.sample for e in group.experiences] for group in await rig.delivered()}
    assert samples == {task.id: list(range(task.n)) for task in batch}


async def test_a_resettable_workflow_is_made_once_a_slot_and_reset_for_every_other_sample(rig, stage):
    started = await rig(workflow="staged_workflow.py:Resettable", runners={"slots": 1})
    await started.roll(stage.tasks("", "", "", n=4))
    groups = await started.delivered()
    resets = [experience.metrics["resets"] for group in groups for experience in group.experiences]

    assert [[experience.sample for experience in group.experiences] for group in groups] == [[0, 1, 2, 3]] * 3
    # Each of the two runners' instances counts from 0, with no gap.
    assert max(map(resets.count, resets)) == resets.count(0) <= 2 and set(resets) == set(range(int(max(resets)) + 1))


async def test_seeds_depend_on_identity_alone(rig):
    async def seeds(batch_id, **config):
        started = await rig(name=f"seeds{len(made)}", dir=base / str(len(made)), **config)
        made.append(await started.roll(tasks(3, n=4), batch_id=batch_id))
        return {(g.task_id, e.sample): e.seed for g in await started.delivered() for e in g.experiences}

    made, base = [], (await rig()).config.base
    first = await seeds("one")
    assert await seeds("one", scheduler={"slice_size": 1}) == first
    assert not set(first.values()) & {*(await seeds("two")).values(), *(await seeds("one", seed=1)).values()}


async def test_a_prompt_over_the_limit_is_dead_at_once_with_both_lengths(rig):
    started = await rig(engine={"max_length": 29})
    await started.roll(tasks(1))
    (dead,) = await started.store.batches.dead()
    assert "29 tokens" in dead.reason and "attempts" not in dead.reason


async def test_a_dead_task_can_be_retried(staged, stage):
    rig = await staged(scheduler={"retries": 0})
    batch = await rig.run.submit(stage.tasks("raise once", ""))
    await batch.wait(60)
    assert await rig.store.batches.retry([dead.seq for dead in await rig.store.batches.dead()]) == 1
    assert counts(await batch.wait(60)) == {"delivered": 2} and await rig.store.batches.dead() == []
    await rig.run.end_of_data()
    assert sorted([group.task_id async for step in rig.run.reader().steps(60) for group in step.groups]) == ["t0", "t1"]


@pytest.mark.slow
async def test_a_workflow_that_ignores_cancellation_gets_its_runner_replaced(staged, stage, monkeypatch):
    monkeypatch.setattr(sample, "GRACE", 0.05)
    rig = await staged(runners={"count": 1}, scheduler={"timeout": 0.3, "retries": 0})
    assert counts(await rig.roll(stage.tasks("deaf"))) == {"dead": 1}
    await eventually(lambda: [str(actor.id) for actor in rig.live("runner")] == ["runner-0.2"])


@pytest.mark.slow
async def test_the_dynamic_timeout_ignores_evals_and_survives_a_restart(staged, stage):
    rig = await staged(scheduler={"timeout": 500, "retries": 0, "dynamic_timeout": {"warmup": 1}})
    await rig.roll(stage.tasks("", ""), kind="eval")
    admission = await rig.store.leases.admit(rig.scheduler.epoch, {}, 0, 1)
    assert (admission.closed_batches, admission.slices) == (0, 0)

    await rig.roll(stage.tasks("", ""))
    await rig.kill_service("scheduler")
    await rig.scheduler.step_down(kill_actors=False)
    await rig.start_scheduler("next")
    assert counts(await asyncio.wait_for(rig.roll(stage.tasks("wait", prefix="u")), 100)) == {"dead": 1}
