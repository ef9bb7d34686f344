"""The `step` column of an export, picking steps, and leaving out what a rewind has superseded."""

import pyarrow.parquet as pq
import pytest

from rollstream.client.export.groups import Omissions
from rollstream.client.export.rows import Selection, export
from rollstream.client.export.steps import StepRanges
from rollstream.errors import InputError
from rollstream.producers import feeder
from tests.support.command import read_jsonl
from tests.support.rig import tasks
from tests.support.training import Trainer, forked, write_rows


async def exported(started, name="out.jsonl", steps=None, **selection):
    """Return the step and task of each row, and the number of superseded groups."""
    path, omitted = started.config.dir.with_name(name), Omissions()
    chosen = Selection(steps=steps and StepRanges.parse(steps), **selection)
    await export(started.history, (await started.store.log.head()).position, path, chosen, omitted)
    rows = read_jsonl(path) if path.suffix == ".jsonl" else pq.read_table(path).to_pylist()
    return [(row["step"], row["task_id"]) for row in rows], len(omitted.superseded)


def read_by(steps):
    return sorted((step.number, group.task_id) for step in steps for group in step.groups)


async def test_rows_have_the_step_that_the_trainer_got_them_in(rig):
    started = await rig(training={"groups_per_step": 2})
    await started.roll(tasks(9))
    steps = await Trainer(started.run).train(until=4)
    for name, chat in (("out.jsonl", False), ("out.parquet", False), ("out.parquet", True)):
        (*rows, unsealed), _ = await exported(started, name, chat=chat)
        assert sorted(rows) == read_by(steps) and unsealed[0] is None
    for text, wanted in (("3", [3]), ("2-3", [2, 3]), ("1, 3-", [1, 3, 4]), ("7", [])):
        assert sorted((await exported(started, steps=text))[0]) == read_by(steps[number - 1] for number in wanted)


@pytest.mark.parametrize("text", ["", "x", "-3", "3,", "1-2-3", "1.5", "3:7", "7-3"])
def test_steps_that_are_no_ranges_are_refused(text):
    with pytest.raises(InputError, match="--steps"):
        StepRanges.parse(text)


async def test_superseded_groups_and_evals_are_left_out_and_counted(rig, make_config, tmp_path, monkeypatch):
    monkeypatch.setattr(feeder, "_POLL_INTERVAL", 0.01)
    settings = {
        "tasks": write_rows(tmp_path / "train.jsonl", range(4)),
        "eval": {"tasks": write_rows(tmp_path / "held.jsonl", [9]), "every_steps": 2},
        "training": {"groups_per_step": 1, "max_staleness": 0},
    }
    parent = await rig(**settings)
    before = await (trainer := Trainer(parent.run)).train()
    await parent.run.evaluations(timeout=15)
    child = await forked(rig, make_config, parent, 2, **settings)

    # The replay does the last eval again and no step, and the rewind after it does both.
    for started, options, groups, evals in ((parent, {}, 0, 1), (parent, {"replay": False}, 2, 2)):
        after = await (await Trainer(started.run).restore(trainer.states[2], **options)).train()
        await started.run.evaluations(timeout=15)
        assert await exported(started) == (read_by(before[:2] + after), groups)
        assert await exported(started, evals=True) == ([(0, "q9"), (2, "q9"), (4, "q9")], evals)
    after = await (await Trainer(child.run).restore(trainer.states[2])).train()
    assert (await exported(child))[0] == read_by(before[:2] + after)
    assert (await exported(parent, steps="0,4", evals=True))[0] == [(0, "q9"), (4, "q9")]
