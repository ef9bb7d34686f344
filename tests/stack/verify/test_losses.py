"""What trainers and producers see of groups that are lost for good, and which tasks are generated again."""

import asyncio
import json
import logging
import shutil

import pytest

from rollstream.cli.handlers.status import once
from rollstream.errors import DamagedError, InputError, RollstreamError
from rollstream.monitoring.status import status
from rollstream.stack.open_run import open_run
from rollstream.stack.verify.inspection import verify
from rollstream.stack.verify.repair import repair
from rollstream.store.log.archive import Archive
from rollstream.store.recovery.losses import MissingTasks
from rollstream.wire.journal import Submitted
from tests.support.command import write_jsonl
from tests.support.rig import tasks
from tests.support.stored_run import StoredRun, drained, flip_in_group
from tests.support.waiting import eventually


def damage_groups(run, *task_ids):
    for segment in run.files_with_groups():
        for outcome in segment.stored:
            if outcome.task_id in task_ids:
                flip_in_group(segment, outcome)


def ids(step):
    return [group.task_id for group in step.groups]


@pytest.mark.system
@pytest.mark.parametrize("groups_per_step", [4, None])
async def test_a_trainer_is_told_of_lost_groups_and_trains_on_each_task_once(tmp_path, caplog, groups_per_step):
    source = {"path": "tasks.jsonl", "batch_size": 4}
    run = StoredRun.new(tmp_path, 16, tasks=source, training={"groups_per_step": groups_per_step})
    async with run.up() as rig:
        reader, steps = rig.run.reader(), []
        async for step in reader.steps(timeout=120):
            steps.append(ids(step))
            if step.number == 1:
                state = await reader.state_dict()
            if step.number < 4:
                await step.ack()
    trained, replayed, unacknowledged = steps[0][0], steps[1][2], steps[3][0]
    damage_groups(run, trained, replayed, unacknowledged)

    async with run.up() as rig:
        await (reader := rig.run.reader()).load_state_dict(state)
        with pytest.raises(DamagedError, match=f"task '{replayed}'.*--repair"):
            await anext(reader.steps(timeout=120))

    actions = " ".join((await repair(run.config)).actions)
    assert "Took 1 damaged group from Redis" in actions and "Queued 1 lost task" in actions
    assert f"the trainer has trained on them: task '{trained}'" in actions

    for restored in (False, True):
        if restored:
            shutil.rmtree(run.dir / "redis")
        async with run.up() as rig:
            caplog.clear()
            ranks = [rig.run.reader(rank=rank, world_size=2) for rank in range(2)]
            for reader in ranks:
                await reader.load_state_dict(state)
            shares = [[step async for step in reader.steps(timeout=120)] for reader in ranks]
            ledger = await drained(rig)
        again = [sorted(ids(one) + ids(other)) for one, other in zip(*shares, strict=True)]
        assert again == [sorted(set(step) - {replayed}) for step in steps[1:]] + [[replayed]]
        tokens = sum(len(one.response_ids) for share in shares for one in share[0].experiences)
        for share in shares:
            assert [[task for _, task in step.lost] for step in share] == [[replayed], [], [], []]
            assert share[0].total_tokens == tokens
        warnings = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
        assert any(f"step 2 lacks 1 group that the archive has lost: task '{replayed}'" in line for line in warnings)
        assert (ledger.submitted, ledger.outcomes["delivered"], ledger.lost) == (16, 16, 0)
    exported, omitted = await run.exported()
    assert exported == sorted({f"t{row}" for row in range(16)} - {trained})
    assert [task for _, task in omitted.lost] == [trained]


@pytest.mark.system
async def test_a_group_that_a_trainer_has_passed_without_saving_a_state_is_not_generated_again(tmp_path):
    run = StoredRun.new(tmp_path)
    async with run.up() as rig:
        await rig.roll(tasks(2), batch_id="first")
        groups = rig.run.reader("trainer").groups(timeout=120)
        passed = [(await anext(groups)).task_id for _ in range(2)]
        await rig.roll(tasks(3)[2:], batch_id="second")
        assert (await anext(groups)).task_id == "q2"
    damage_groups(run, passed[0], "q2")
    report = await repair(run.config)
    assert report.missing == [MissingTasks("second", 1, ["q2"])]
    assert f"has trained on them: task '{passed[0]}'" in " ".join(report.actions)


@pytest.mark.parametrize("way_on", ["submit", pytest.param("cancel", marks=pytest.mark.system)])
async def test_tasks_from_a_script_are_named_and_nothing_ends_without_them(tmp_path, way_on):
    run = StoredRun.new(tmp_path)
    async with run.up() as rig:
        await rig.roll(tasks(6), batch_id="mine")
        await rig.run.end_of_data()
    damage_groups(run, "q1", "q4")
    (missing,) = (await repair(run.config)).missing
    assert (missing.batch, missing.count, sorted(missing.tasks)) == ("mine", 2, ["q1", "q4"])
    if way_on == "cancel":
        shutil.rmtree(run.dir / "redis")
    async with open_run(run.config) as opened:
        assert "2 tasks missing" in (await status(opened.store, stopped=True))["waiting_for"]

    async with run.up() as rig:
        await rig.run.end_of_data()
        seen, reader = [], rig.run.reader()
        with pytest.raises(RollstreamError, match="lost 2 tasks, of 'mine'"):
            async for group in reader.groups(timeout=120):
                seen.append(group.task_id)
        await (rig.roll(tasks(6), batch_id="mine") if way_on == "submit" else rig.run.batch("mine").cancel())
        await rig.run.end_of_data()
        seen += [group.task_id async for group in reader.groups(timeout=120)]
        outcomes = [outcome.outcome async for outcome in rig.run.batch("mine").outcomes(120)]
        ledger = await drained(rig)
    assert sorted(seen) == [f"q{i}" for i in range(6) if way_on == "submit" or i not in (1, 4)]
    assert outcomes[6:] == ["delivered" if way_on == "submit" else "cancelled"] * 2
    assert (ledger.submitted, ledger.outcomes["delivered"], ledger.lost) == (6, len(seen), 0)
    shutil.rmtree(run.dir / "redis")
    report = await verify(run.config)
    assert report.sound and not report.missing


@pytest.mark.system
async def test_a_batch_that_is_still_pending_gets_only_its_lost_task_again(tmp_path):
    (tmp_path / "flow.py").write_text(
        "import asyncio, pathlib\n"
        "async def flow(task, ctx):\n"
        "    while task.id == 'q2' and pathlib.Path(__file__).with_name('hold').exists():\n"
        "        await asyncio.sleep(0.01)\n"
        "    await (chat := ctx.chat(task.messages)).generate()\n"
        "    return chat.experience(reward=1)\n"
    )
    (tmp_path / "hold").touch()
    run = StoredRun.new(tmp_path, workflow="flow.py:flow")
    async with run.up() as rig:
        await rig.run.submit(tasks(3), "mine")

        async def two_are_done():
            return (await rig.store.ledger()).offset == 2

        await eventually(two_are_done)
    damage_groups(run, "q0")
    assert (await repair(run.config)).missing == [MissingTasks("mine", 1, ["q0"])]
    restored = run.copy(tmp_path.with_name(f"{tmp_path.name}-restored"))
    shutil.rmtree(restored.dir / "redis")
    assert (await verify(restored.config)).missing == [MissingTasks("mine", 2, ["q0"])]
    for each in (run, restored):
        (each.folder / "hold").unlink()
        async with each.up() as rig:
            assert (await rig.roll(tasks(3), batch_id="mine")).outcomes["delivered"] == 3
        assert (await each.exported())[0] == ["q0", "q1", "q2"]


STAGES = {
    "stages": [
        {"steps": 2, "tasks": {"path": "tasks.jsonl", "batch_size": 3, "selector": "shuffle"}},
        {
            "tasks": [
                {"path": "tasks.jsonl", "name": "hard", "batch_size": 4, "selector": "difficulty"},
                {"path": "tasks.jsonl", "name": "plain", "batch_size": 4},
            ]
        },
    ],
    "eval": {"tasks": {"path": "tasks.jsonl", "name": "test", "limit": 2}, "at_start": True, "at_end": False},
}


async def submissions(run):
    records = (record for segment in Archive(run.dir).segments() for record in segment.records)
    return [(record.batch, record.digest) for record in records if isinstance(record, Submitted)]


async def to_the_end(run):
    async with run.up() as rig:

        async def ended():
            return (await rig.store.ledger()).ended

        await eventually(ended)
        return await drained(rig)


@pytest.mark.system
async def test_stages_mixes_and_a_selector_that_learns_survive_the_loss_of_all_but_the_records(tmp_path):
    run = StoredRun.new(tmp_path, 8, **STAGES)
    first = await to_the_end(run)
    exported, submitted = (await run.exported())[0], await submissions(run)
    for name in ("redis", "archive"):
        shutil.rmtree(run.dir / name)
    (run.dir / "explorer_meta.json").unlink()

    report = await repair(run.config)
    assert report.sound and "samples, but not the scores" in " ".join(report.actions)
    ledger = await to_the_end(run)
    assert (ledger.submitted, ledger.outcomes) == (first.submitted, first.outcomes)
    assert (await run.exported())[0] == exported and await submissions(run) == submitted
    assert len(exported) == 22


async def test_a_task_file_that_has_changed_is_not_taken_for_the_lost_tasks(finished):
    damage_groups(finished, "t5")
    rows = (path := finished.folder / "tasks.jsonl").read_text()
    write_jsonl(path, [{"id": f"t{row}", "prompt": "another question"} for row in range(24)])
    report = await repair(finished.config)
    assert not report.sound and "no longer give the tasks of batch 'train-2'" in report.damage[0].message
    assert report.missing == [MissingTasks("train-2", 1, ["t5"])]
    assert [damage.kind for damage in (await verify(finished.config)).damage] == ["feeder"]
    path.write_text(rows)
    assert (await repair(finished.config)).actions == ["Queued 1 lost task again: start the run to generate them."]


async def test_status_does_not_call_a_live_run_done_once_it_has_lost_a_file(rig, capsys):
    started = await rig()
    await started.roll(tasks(1))
    await started.run.end_of_data()
    await started.history.flush(60)
    for state in ("done", "failed"):
        await once(started.config, None, as_json=True)
        assert json.loads(capsys.readouterr().out)["state"] == state
        shutil.rmtree(started.config.dir / "archive", ignore_errors=True)
    await started.stop()
    started.services.clear()


async def test_a_run_on_an_external_redis_is_checked_while_it_is_up_and_repaired_once_it_is_not(rig):
    started = await rig()
    await started.roll(tasks(3), batch_id="mine")
    await started.history.flush(60)
    (segment,) = (segment for segment in Archive(started.config.dir).segments() if segment.stored)
    flip_in_group(segment, lost := segment.stored[0])
    (found,) = (await verify(started.config)).damage
    assert [group.task for group in found.groups] == [lost.task_id]
    with pytest.raises(InputError, match="is up"):
        await repair(started.config)

    await started.stop()
    started.services.clear()
    await started.store.registry.forget_processes()
    report = await asyncio.wait_for(repair(started.config), 120)
    assert report.sound and report.missing == [MissingTasks("mine", 1, [lost.task_id])]
