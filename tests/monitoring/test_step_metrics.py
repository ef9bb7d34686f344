"""`step.metrics`, which users hand to their experiment tracker."""

from collections import Counter
from statistics import fmean

import numpy as np
import pytest

from rollstream import Task
from rollstream.client.run import AsyncRun
from rollstream.client.step import Step
from rollstream.store.keys import Key
from rollstream.store.log.lineage import Lineage
from rollstream.wire.journal import Outcome
from tests.support.rig import tasks
from tests.support.training import Trainer, forked, write_rows

CODE = """
async def solve(task, ctx):
    if task.data["kind"] == "fails":
        raise ValueError("this row fails")
    chat = ctx.chat(task.messages)
    await chat.generate()
    return chat.experience(reward=float(ctx.sample == 0 or task.data["kind"] == "easy"))
"""
DROPPED = ("filtered", "stale", "cancelled", "dead")


async def test_a_steps_metrics_are_flat_floats_of_what_it_holds(rig, workflow):
    started = await rig(workflow=workflow, engine={"args": {"replies": ["four"]}}, sampling={"max_tokens": 99})
    await started.roll([Task(prompt="a", n=2), Task(prompt="b", n=1, data={"then": "Sure?"})])
    step = await anext(started.run.reader().steps())
    metrics, arrays = step.metrics, step.to_numpy()

    assert {type(value) for value in metrics.values()} == {float}
    longest = max(len(experience.response_ids) for experience in step.experiences)
    wanted = {
        "groups": 2,
        "samples": 3,
        "reward": (0.5 + 0) / 2,
        "reward_std": np.std([0, 1, 0]),
        "reward_max": 1,
        "zero_variance_groups": 0.5,
        "action_tokens": 4 * 5,
        "response_tokens": (5 + longest) / 2,
        "response_tokens_max": longest,
        "truncated": 0,
        "logprob": arrays["logprobs"][arrays["action_mask"]].mean(),
        "staleness": 0,
    }
    assert {name: metrics[f"rollout/{name}"] for name in wanted} == pytest.approx(wanted)


def test_a_rank_with_no_groups_reports_no_nan():
    assert set(Step(1, [], ack=print).metrics.values()) == {0}


@pytest.fixture
def dropping(tmp_path):
    """The settings of a run in which, of every four tasks, one is filtered, one dies and two are delivered."""
    (tmp_path / "code.py").write_text(CODE)
    rows = write_rows(tmp_path / "t.jsonl", range(16), kind=lambda n: ("easy", "fails", "mixed", "mixed")[n % 4])
    return {
        "tasks": {"path": rows, "n": 2, "batch_size": 4},
        "workflow": "code.py:solve",
        "scheduler": {"retries": 0},
        "pipeline": {"operators": ["zero_variance"]},
    }


def counts_of(steps):
    names = [*(f"groups_{outcome}" for outcome in DROPPED), "reward_before_filtering"]
    return {step.number: [step.metrics[f"rollout/{name}"] for name in names] for step in steps}


async def assert_agree_with_lineage(started, steps):
    lineage = await Lineage.read(started.history)
    outcomes = [one async for page in started.history.replay() for one in page if isinstance(one, Outcome)]
    for number, found in counts_of(steps).items():
        own = [outcome for outcome in outcomes if lineage.step_of(outcome) == number]
        ended = Counter(outcome.outcome for outcome in own)
        reward = fmean(fmean(outcome.summary.rewards) for outcome in own if outcome.summary.rewards)
        assert found == pytest.approx([*(ended[outcome] for outcome in DROPPED), reward])


async def test_every_rank_and_a_replay_get_the_drops_on_the_way_to_a_step(rig, dropping):
    started = await rig(**dropping, training={})
    without_folder = AsyncRun(started.store, None)
    ranks = [[step async for step in without_folder.reader("other", rank, 2).steps(15)] for rank in (0, 1)]
    first = await Trainer(started.run).train()
    again = await (await Trainer(started.run).restore(None)).train()

    for steps in (*ranks, first, again):
        assert counts_of(steps) == {number: [1, 0, 0, 1, pytest.approx(2 / 3)] for number in (1, 2, 3, 4)}
    assert {step.metrics["rollout/reward"] for step in first} == {0.5}
    assert [{step.metrics["rollout/replayed"] for step in steps} for steps in (first, again)] == [{0}, {1}]


async def test_the_drops_of_a_step_that_is_not_sealed_survive_a_restore(rig, dropping):
    del dropping["tasks"]
    started = await rig(**dropping, training={"groups_per_step": 2})

    async def roll(*kinds):
        for kind in kinds:
            await started.roll([Task(prompt="q", n=2, data={"kind": kind})])

    await roll("easy", "mixed", "mixed", "easy", "easy", "fails", "mixed")
    await started.history.flush(15)
    await started.store.client.call("DEL", *await started.store.client.keys())
    await started.run.status()  # Waits for the restore.
    await roll("fails", "mixed")
    await started.run.end_of_data()
    steps = [step async for step in started.run.reader().steps(15)]
    assert counts_of(steps) == {1: [1, 0, 0, 0, pytest.approx(2 / 3)], 2: [2, 0, 0, 2, 0.75]}
    assert not await started.store.client.call("EXISTS", started.store.client.key(Key.STEP_COUNTS))


@pytest.mark.parametrize("training", [{"groups_per_step": 3}, {}], ids=["groups", "batches"])
async def test_what_a_rewind_or_a_fork_supersedes_is_not_counted(rig, make_config, dropping, training):
    settings = dropping | {"training": training | {"max_staleness": 1}}
    started = await rig(**settings)
    await (trainer := Trainer(started.run)).train(until=2)
    child = await forked(rig, make_config, started, 1, **settings)
    for run, options in ((started, {"replay": False}), (child, {})):
        steps = await (await Trainer(run.run).restore(trainer.states[1], **options)).train()
        assert steps[0].number == 2
        await assert_agree_with_lineage(run, steps)


async def test_a_step_that_an_earlier_release_began_has_no_counts(rig):
    started = await rig(training={"groups_per_step": 2})
    await started.roll(tasks(1))
    await started.store.client.call("DEL", started.store.client.key(Key.STEP_COUNTS))
    await started.roll(tasks(3))
    await started.run.end_of_data()
    assert ["rollout/groups_dead" in step.metrics async for step in started.run.reader().steps(15)] == [False, True]
