"""Forks on real Redis: what a child keeps of its parent, and which tasks it goes on with."""

import json
from collections import Counter

import pytest

from rollstream.errors import InputError, RollstreamError
from rollstream.producers import feeder
from rollstream.stack.fork import fork
from rollstream.store.log.archive import Archive
from rollstream.store.recovery.checkpoints import Checkpoint
from tests.support.rig import tasks
from tests.support.training import Trainer, forked, questions, write_rows
from tests.support.waiting import eventually

PACED = {"groups_per_step": 2, "max_staleness": 1}
CODE = """
def half(response, task, experience):
    return float(experience.sample == 0 and not task.data.get("flat"))

async def flaky(task, ctx):
    if task.data.get("fails"):
        raise ValueError("this row fails")
    chat = ctx.chat(task.messages)
    await chat.generate()
    return chat.experience()
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch, tmp_path):
    monkeypatch.setattr(feeder, "_POLL_INTERVAL", 0.01)
    monkeypatch.setattr("rollstream.client.reading.deadlock.GRACE", 0.2)
    (tmp_path / "code.py").write_text(CODE)


@pytest.fixture
def go_on(rig, make_config):
    """Fork a trained parent, and return the child's rig and the steps that it trains on from the parent's state."""

    async def go_on_(parent, trainer, step, until=None, **settings):
        child = await forked(rig, make_config, parent, step, **{"training": PACED} | settings)
        child.trainer = await Trainer(child.run).restore(trainer.states[step])
        return child, await child.trainer.train(until)

    return go_on_


async def trained(rig, until, **settings):
    parent = await rig(**{"training": PACED} | settings)
    trainer = Trainer(parent.run)
    return parent, trainer, await trainer.train(until)


@pytest.mark.parametrize("selector", ["sequential", "shuffle"])
@pytest.mark.parametrize("training", [PACED, {"max_staleness": 1}], ids=["groups", "batches"])
async def test_each_task_is_used_once_an_epoch_along_each_lineage(rig, go_on, tmp_path, selector, training):
    rows = {"path": write_rows(tmp_path / "t.jsonl", range(6)), "epochs": 3, "batch_size": 2, "selector": selector}
    parent, trainer, before = await trained(rig, 7, tasks=rows | {"n": 2}, training=training)
    child, after = await go_on(parent, trainer, 4, tasks=rows | {"n": 3}, training=training, seed=1)

    assert [step.number for step in after] == [5, 6, 7, 8, 9] and not any(step.replayed for step in after)
    assert {len(group.experiences) for step in after for group in step.groups} == {3}
    for steps in (before[:4] + after, before + await trainer.train()):
        assert [sorted(questions(steps[first : first + 3])) for first in (0, 3, 6)] == [list(range(6))] * 3
    ledger = await child.store.ledger()
    assert (ledger.submitted, ledger.outcomes["delivered"], ledger.samples["delivered"]) == (18, 18, 8 * 2 + 10 * 3)
    first_file = min(Archive(child.config.dir).folder.iterdir())
    assert first_file.samefile(parent.config.dir / "archive" / first_file.name)


async def test_a_child_outlives_its_parent_and_can_be_forked_itself(rig, go_on, tmp_path):
    path = write_rows(tmp_path / "t.jsonl", range(10), ids=False)
    rows = {"path": path, "selector": "shuffle"}
    parent, trainer, first = await trained(rig, 4, tasks=rows)
    write_rows(path, range(13, -1, -1), ids=False)
    child, second = await go_on(parent, trainer, 2, until=5, tasks=rows, delete_parent=True)
    write_rows(path, range(16), ids=False)
    grandchild, third = await go_on(child, child.trainer, 4, tasks=rows)

    assert sorted(questions(first[:2] + second[:2] + third)) == list(range(16))
    history = [step async for step in grandchild.run.reader("other").steps(timeout=120)]
    assert questions(history) == questions(first[:2] + second[:2] + third)


EDITS = {
    "rows added in front": ({}, [100, 101, *range(8)]),
    "a used and an unused row removed": ({}, [1, 2, 3, 4, 6, 7]),
    "another system prompt": ({"system": "Be brief."}, range(8)),
    "another template, and rows reversed": ({"template": "Solve: {prompt}"}, range(7, -1, -1)),
    "the set renamed, and rows added": ({"name": "v2", "selector": "shuffle"}, [100, *range(8)]),
}


@pytest.mark.parametrize("edit", EDITS)
async def test_used_tasks_are_recognised_in_an_edited_file(rig, go_on, tmp_path, edit):
    path = write_rows(tmp_path / "t.jsonl", range(8), ids=False)
    parent, trainer, _ = await trained(rig, 3, tasks={"path": path})
    settings, numbers = EDITS[edit]
    write_rows(path, list(numbers), ids=False)
    child, after = await go_on(parent, trainer, 2, tasks={"path": path} | settings)
    assert sorted(questions(after)) == sorted(set(numbers) - {0, 1, 2, 3})
    assert child.made.sets[0].unmatched == (0 not in numbers)


async def test_a_row_with_an_id_stays_used_when_its_text_is_edited(rig, go_on, tmp_path):
    path = write_rows(tmp_path / "t.jsonl", range(8))
    parent, trainer, _ = await trained(rig, 3, tasks={"path": path})
    path.write_text(path.read_text().replace("question", "mended question"))
    more = write_rows(tmp_path / "more.jsonl", range(4), prompt=lambda n: f"other {100 + n}")
    _, after = await go_on(parent, trainer, 2, tasks=[{"path": path}, {"path": more}])
    assert sorted(questions(after)) == [4, 5, 6, 7, 100, 101, 102, 103]


@pytest.mark.parametrize("ids", [True, False])
async def test_rows_that_share_a_prompt_are_told_apart_by_their_other_columns(rig, go_on, tmp_path, ids):
    def write(numbers):
        return write_rows(tmp_path / "t.jsonl", numbers, ids, prompt=lambda n: "Fix it.", repo=lambda n: n)

    parent, trainer, _ = await trained(rig, 3, tasks=write(range(8)))
    child, after = await go_on(parent, trainer, 2, tasks=write([0, 2, 4, 5, 6, 7]))
    assert sorted(group.task.data["repo"] for step in after for group in step.groups) == [4, 5, 6, 7]
    assert (child.made.sets[0].used, child.made.sets[0].unmatched) == (2, 2)


@pytest.mark.parametrize(("name", "numbers"), [("t", range(100, 104)), ("other", [0, 100, 101, 102, 103])])
async def test_other_tasks_start_at_their_first_epoch(rig, go_on, tmp_path, name, numbers):
    parent, trainer, _ = await trained(rig, 4, tasks={"path": write_rows(tmp_path / "t.jsonl", range(4)), "epochs": 3})
    _, after = await go_on(parent, trainer, 4, tasks=write_rows(tmp_path / f"{name}.jsonl", numbers))
    assert sorted(questions(after)) == [100, 101, 102, 103]


@pytest.mark.parametrize("names", [["mid", "hard"], ["new", "easy", "mid", "hard"], ["mid"]], ids="-".join)
async def test_the_stage_is_found_in_another_list_of_stages(rig, go_on, tmp_path, names):
    sets = {"easy": range(2), "mid": range(10, 18), "hard": range(20, 22), "new": range(30, 32)}
    stages = {name: {"tasks": write_rows(tmp_path / f"{name}.jsonl", numbers)} for name, numbers in sets.items()}
    parent, trainer, _ = await trained(rig, 3, stages=[stages[name] for name in ("easy", "mid", "hard")])
    child, after = await go_on(parent, trainer, 2, until=4, stages=[stages[name] for name in names])
    after = after[:1] + await (await Trainer(child.run).restore(child.trainer.states[3], replay=False)).train()
    assert sorted(questions(after)) == [*range(12, 18), *(sets["hard"] if "hard" in names else ())]


async def test_dead_tasks_run_again_and_filtered_ones_only_after_the_step(rig, go_on, tmp_path):
    path = write_rows(tmp_path / "t.jsonl", range(12), fails=lambda n: n == 1, flat=lambda n: n in (0, 9))
    common = {"tasks": {"path": path, "n": 2}, "reward": "code.py:half", "scheduler": {"retries": 0}}
    filtering = {"workflow": "code.py:flaky", "pipeline": {"operators": ["zero_variance"]}}
    parent, trainer, before = await trained(rig, None, training=PACED | {"max_staleness": 0}, **common, **filtering)
    assert sorted(questions(before[:2])) == [2, 3, 4, 5]
    child, after = await go_on(parent, trainer, 2, **common)
    assert sorted(questions(after)) == [1, *range(6, 12)]
    outcomes = (await child.store.ledger()).outcomes
    assert +Counter(outcomes) == {"delivered": 11, "filtered": 1} and not await child.store.batches.dead()


async def test_a_selector_has_learned_from_the_kept_steps_alone(rig, go_on, tmp_path):
    (tmp_path / "pick.py").write_text(
        "class Seen:\n"
        "    def __init__(self, tasks, seed): self.rows = []\n"
        "    def pick(self, epoch, index, count): return range(index, index + count)\n"
        "    def feedback(self, row, rewards): self.rows.append(row)\n"
        "    def state_dict(self): return self.rows\n"
        "    def load_state_dict(self, rows): self.rows = rows\n"
    )
    rows = {"path": write_rows(tmp_path / "t.jsonl", range(12)), "selector": "pick.py:Seen", "batch_size": 2}
    settings = {"tasks": rows, "reward": "code.py:half", "training": PACED}
    parent, trainer, _ = await trained(rig, 5, **settings)
    child, _ = await go_on(parent, trainer, 2, **settings)
    (state,) = (await Checkpoint(child.store.client, None, "explorer").read_hash())["taskset_states"]
    assert sorted(state["learned"][:4]) == [0, 1, 2, 3] and len(set(state["learned"])) == len(state["learned"]) > 4


async def test_a_child_keeps_the_evals_up_to_its_step(rig, go_on, tmp_path):
    evals = {"tasks": {"path": write_rows(tmp_path / "held.jsonl", range(50, 53)), "n": 2}, "every": 2, "at_end": False}
    settings = {"tasks": write_rows(tmp_path / "t.jsonl", range(12)), "eval": evals, "reward": "code.py:half"}
    parent, trainer, _ = await trained(rig, None, **settings)
    theirs = await parent.run.evaluations(timeout=120)
    child, _ = await go_on(parent, trainer, 3, **settings | {"eval": evals | {"tasks": evals["tasks"] | {"n": 1}}})
    ours = await child.run.evaluations(timeout=120)
    assert [one.step for one in ours] == [one.step for one in theirs] == [0, 2, 4, 6]
    assert ours[:2] == theirs[:2] and [one.scores.keys() for one in ours[2:]] == [{"mean@1", "pass@1"}] * 2


@pytest.mark.parametrize("training", [PACED, {"max_staleness": 1}], ids=["groups", "batches"])
async def test_a_producer_submits_its_batches_again_and_only_unused_tasks_run(rig, make_config, training):
    async def produce(started, n):
        batches = [await started.run.submit(tasks(12, n=n)[at : at + 3], f"part-{at}") for at in range(0, 12, 3)]
        await started.run.end_of_data()
        return batches

    parent = await rig(training=training)
    await produce(parent, 2)
    trainer = Trainer(parent.run)
    before = await trainer.train(until=3)
    child = await forked(rig, make_config, parent, 2, training=training)
    batches = await produce(child, 4)
    await produce(child, 4)
    after = await (await Trainer(child.run).restore(trainer.states[2])).train()
    assert sorted(questions(before[:2] + after)) == list(range(12))
    assert {len(group.experiences) for step in after for group in step.groups} == {4}
    assert [(await batch.wait(120)).outcomes["delivered"] for batch in batches] == [3] * 4
    with pytest.raises(InputError, match="fork again with `--step 0`"):
        await child.run.reader("trainer").load_state_dict(None, replay=False)


async def test_a_child_without_the_weights_of_its_step_waits_for_them(rig, make_config, tmp_path):
    settings = {"tasks": write_rows(tmp_path / "t.jsonl", range(8)), "training": {"groups_per_step": 2}}
    parent = await rig(**settings)
    await eventually(lambda: parent.history.step(2))
    await parent.run.publish_weights(None, step=2, engines=[0])
    child = await forked(rig, make_config, parent, 2, **settings)
    assert child.made.weights_step is None
    with pytest.raises(RollstreamError, match="until publish_weights is called"):
        await Trainer(child.run).train()
    await child.run.publish_weights(None, step=2)
    assert [step.number for step in await Trainer(child.run).train()] == [3, 4]


async def test_a_fork_that_is_refused_leaves_nothing(rig, make_config, tmp_path):
    path = write_rows(tmp_path / "t.jsonl", range(4))
    parent, _, _ = await trained(rig, None, tasks=path)
    (tmp_path / "bad.jsonl").write_text(json.dumps({"prompt": "fine"}) + "\n{broken\n")
    child = {"name": "child", "dir": tmp_path / "forks" / "child", "tasks": path}
    for step, settings, message in [
        (3, {}, "has steps 1 to 2, so it cannot be forked at step 3"),
        (1, {"name": parent.config.name}, "another name"),
        (1, {"dir": parent.config.dir / "child"}, "within the parent's folder"),
        (1, {"dir": tmp_path}, "exists already"),
        (1, {"tasks": tmp_path / "bad.jsonl"}, "bad.jsonl, line 2"),
    ]:
        with pytest.raises(InputError, match=message):
            await fork(parent.config, make_config(**child | settings), step)
    assert not list((tmp_path / "forks").iterdir())
