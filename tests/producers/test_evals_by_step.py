"""Evals fall on the same steps whatever restarts do to version numbers, and a trainer gets each once for its logger."""

import asyncio
from contextlib import aclosing
from pathlib import Path

import pytest

from rollstream import Task
from rollstream.cli.handlers.eval_plan import step_of
from rollstream.client.run import AsyncRun
from rollstream.errors import InputError
from rollstream.monitoring.due_evals import due_version
from rollstream.monitoring.scores import EvalScores
from rollstream.producers import feeder
from rollstream.wire.journal import BatchRewind, Outcome, Published, Retried, Rewound, Submitted, Summary
from tests.support.training import Trainer, forked, write_rows
from tests.support.waiting import eventually

CODE = """
import asyncio, os

async def solve(task, ctx):
    while task.data.get("gate") and not os.path.exists(task.data["gate"]):
        await asyncio.sleep(0.01)
    chat = ctx.chat(task.messages)
    await chat.generate()
    return chat.experience(reward=float(ctx.sample == 0))
"""


@pytest.fixture
def settings(tmp_path, monkeypatch):
    """A function that returns the settings of a run with one task in each step, and two eval tasks in two batches."""
    monkeypatch.setattr(feeder, "_POLL_INTERVAL", 0.01)
    (tmp_path / "code.py").write_text(CODE)

    def settings_(steps=9, sync_every=1, gate=None, **plan):
        held = write_rows(tmp_path / "held.jsonl", range(2), gate=lambda _: gate)
        return {
            "tasks": write_rows(tmp_path / "train.jsonl", range(steps)),
            "eval": {"tasks": {"path": held, "n": 2, "batch_size": 1}} | plan,
            "training": {"groups_per_step": 1, "max_staleness": 0, "sync_every": sync_every},
            "workflow": "code.py:solve",
        }

    return settings_


async def labels(started):
    """Return the step of each eval, after checking that the weights of just that step sampled it."""
    found = await started.run.evaluations(timeout=15)
    assert all(e.versions == (e.version, e.version) and e.last_step == e.step and e.scored == 2 for e in found)
    return [e.step for e in found]


@pytest.mark.parametrize("plan", [{"every": 3}, {"every_steps": 3}], ids=str)
async def test_restarts_do_not_move_or_double_the_evals(rig, settings, plan):
    started = await rig(**settings(**plan))
    first = await Trainer(started.run).restore(None)
    await first.train(until=3)
    second = await Trainer(started.run).restore(first.states[3])
    await second.train(until=7)
    third = await Trainer(started.run).restore(second.states[4])

    *_, abandoned = await started.run.evaluations(timeout=15)
    assert abandoned.heading() == "held at abandoned step 6, version 8 (2 of 2 tasks)"
    await third.train()
    await Trainer(started.run).restore(third.states[9])
    assert await labels(started) == [0, 3, 6, 9]
    assert (await started.run.evaluations())[2].heading() == "held at step 6, version 12 (2 of 2 tasks)"


@pytest.mark.parametrize(
    ("plan", "published", "wanted"),
    [
        ({"every": 2}, [0, 2, 3, 4, 6, 8, 10, 7, 8], [4, 8]),
        ({"every": 2}, [1, 2, 3, 4], [2, 4]),
        ({"every_steps": 3}, [2, 4, 6, 8, 10], [4, 6, 10]),
    ],
    ids=["restored between publications", "more publications than declared", "first at or after"],
)
async def test_evals_under_sync_every(rig, settings, plan, published, wanted):
    given = settings(sync_every=2, at_start=False, at_end=False, **plan)
    started = await rig(**given | {"training": {"sync_every": 2}})
    for step in published:
        await started.run.publish_weights(None, step=step, wait=False, timeout=15)
    assert await labels(started) == wanted


async def test_no_eval_is_due_of_weights_that_are_abandoned_while_that_is_decided(rig, settings, monkeypatch):
    started = await rig(**settings(every_steps=3))
    await Trainer(started.run).train(until=4)
    await started.kill_service("feeder")
    ledger, weights = await started.store.ledger(), started.store.weights

    async def go_back_after_reading(numbers):
        monkeypatch.delattr(weights, "versions")
        found = await weights.versions(numbers)
        await weights.publish(1)
        return found

    monkeypatch.setattr(weights, "versions", go_back_after_reading)
    assert await due_version(started.config, started.store, ledger, 3) is None


async def test_with_no_trainer_every_publication_counts(rig, settings):
    started = await rig(**settings(every=1, at_start=False) | {"training": None, "tasks": []})
    for step in (0, 0, 5):
        await started.run.publish_weights(None, step=step, timeout=15)
    assert await labels(started) == [0, 0, 5]
    assert [row["eval/step"] for row in await started.run.new_eval_metrics()] == [0, 0, 5]


async def test_colocated_engines_stay_awake_for_an_eval_that_the_feeder_is_late_for(rig, settings, monkeypatch):
    monkeypatch.setattr(feeder, "_POLL_INTERVAL", 0.1)
    started = await rig(**settings(steps=2, every_steps=1, at_start=False), engine={"colocate": True})
    trainer = Trainer(started.run)
    async with aclosing(trainer.reader.steps(15)) as steps:
        await anext(steps)
        await started.kill_service("feeder")
        await started.run.publish_weights(None, step=1, timeout=15)
        await eventually(lambda: started.history.step(2))
        await started.start_service("feeder", feeder.run_feeder)
        await anext(steps)
    assert [(e.step, e.pending) for e in await started.run.evaluations(wait=False)] == [(1, 0)]


async def test_a_rewind_and_a_fork_keep_the_evals_up_to_their_step(rig, make_config, settings):
    parent = await rig(**settings(steps=6, every=2))
    await (trainer := Trainer(parent.run)).train(until=5)
    assert [row["eval/step"] for row in await parent.run.new_eval_metrics(wait=True)] == [0, 2, 4]
    child = await forked(rig, make_config, parent, 3, **settings(steps=6, every=2))

    for started, options, news in ((parent, {"replay": False}, [4, 6]), (child, {}, [0, 2, 4, 6])):
        await (restored := Trainer(started.run)).reader.load_state_dict(trainer.states[3], **options)
        assert await labels(started) == [0, 2]
        await started.run.publish_weights(None, step=3, timeout=15)
        await restored.train()
        assert await labels(started) == [0, 2, 4, 6]
        assert [row["eval/step"] for row in await started.run.new_eval_metrics()] == news


async def test_a_trainer_gets_each_eval_once_as_flat_floats(rig, settings, tmp_path):
    given = settings(steps=3, every_steps=1, at_start=False)
    given["eval"]["tasks"] = [given["eval"]["tasks"], given["eval"]["tasks"] | {"name": "other", "n": 1}]
    started = await rig(**given)
    assert await started.run.new_eval_metrics() == []
    await (trainer := Trainer(started.run)).train(until=2)

    first, second = await started.run.new_eval_metrics(wait=True, timeout=15)
    assert {type(value) for value in first.values()} == {float} and first.keys() == second.keys()
    wanted = {"step": 1, "held/mean@2": 0.5, "held/pass@2": 1, "held/pass@2_stderr": 0, "other/mean@1": 1}
    assert {name: first[f"eval/{name}"] for name in wanted} == wanted and second["eval/step"] == 2
    await started.roll([Task(prompt="by hand")], batch_id="extra", kind="eval")
    assert [(row["eval/step"], row["eval/extra/scored"]) for row in await started.run.new_eval_metrics()] == [(2, 1)]

    await started.history.flush(15)
    await started.store.client.call("DEL", *await started.store.client.keys())
    await started.run.status()  # Waits for the restore.
    await trainer.restore(trainer.states[2])
    await trainer.train()
    assert [row["eval/step"] for row in await started.run.new_eval_metrics(wait=True, timeout=15)] == [3]
    restarted = AsyncRun(started.store, started.config.dir, started.config)
    calls = await asyncio.gather(restarted.new_eval_metrics(), restarted.new_eval_metrics())
    assert sorted([row["eval/step"] for row in rows] for rows in calls) == [[], [1, 2, 3]]


async def test_an_eval_that_does_not_hold_the_weights_says_which_steps_sampled_it(rig, settings, tmp_path):
    gate = tmp_path / "gate"
    started = await rig(**settings(3, gate=str(gate), every_steps=2, at_start=False, at_end=False, hold_weights=False))
    await (trainer := Trainer(started.run)).train(until=2)
    await eventually(lambda: started.run.evaluations(wait=False))
    await trainer.train()
    assert await started.run.new_eval_metrics() == []
    gate.touch()
    (row,) = await started.run.new_eval_metrics(wait=True, timeout=15)
    assert (row["eval/step"], row["eval/held/last_step"]) == (2, 3)
    assert (await started.run.evaluations())[0].heading() == "held at steps 2-3, version 3 (2 of 2 tasks)"


def test_scores_follow_retries_and_withdrawals():
    scores, at = EvalScores(), {"position": 1, "time": 0}

    def evaluate(version, outcome="evaluated", reward=1.0, submit=True):
        batch = f"eval/v{version}/held/1"
        if submit:
            scores.add(Submitted(batch, "eval", 1, "", 1, **at))
        summary = Summary([reward], oldest_version=version, newest_version=version)
        scores.add(Outcome(1, batch, "a", "eval", outcome, summary=summary, **at))

    def found():
        return [(e.step, e.scores["mean@1"].mean if e.scores else e.failed) for e in scores.evaluations()]

    evaluate(0, "dead")
    for version in (1, 2):
        scores.add(Published(version, 10 * version, "", **at))
        evaluate(version)
    assert found() == [(0, {"dead": 1}), (10, 1), (20, 1)]
    scores.add(Retried(1, "eval/v0/held/1", "a", **at))
    evaluate(0, reward=0.5, submit=False)
    scores.add(Rewound(10, [BatchRewind(f"eval/v{version}/held/1", withdrawn=True) for version in (1, 2)], **at))
    assert found() == [(0, 0.5)]
    evaluate(1, reward=0.25)
    assert found() == [(0, 0.5), (10, 0.25)]


def test_two_intervals_are_refused(make_config):
    with pytest.raises(InputError, match="`every` and `every_steps`"):
        make_config(eval={"tasks": "held.jsonl", "every": 2, "every_steps": 3})


def test_a_checkpoint_is_labelled_with_the_step_in_its_path():
    paths = ("out/checkpoint-500", "global_step_40/actor", "out/final", "llama-7")
    assert [step_of(Path(path)) for path in paths] == [500, 40, None, None]
