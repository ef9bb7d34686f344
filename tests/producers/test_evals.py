"""Evals: when they run, what they are labelled with, and their scores."""

import itertools
import json
import shutil
import statistics

import numpy as np
import pytest

from rollstream.cli.handlers.eval_plan import eval_config
from rollstream.monitoring.due_evals import outstanding
from rollstream.monitoring.reduce import reduce
from rollstream.monitoring.scores import score
from rollstream.producers.feeder import run_feeder
from tests.support.command import SHARED, read_jsonl, write_jsonl
from tests.support.rig import tasks
from tests.support.waiting import eventually

SOLUTIONS = SHARED / "data" / "gsm8k" / "model_solutions.jsonl"
MODELS = ("6b_finetuning", "6b_verification", "175b_finetuning", "175b_verification")
CODE = f"""
import asyncio, os

async def solve(task, ctx):
    if task.data.get("fails"):
        raise ValueError("this row always fails")
    while "gate" in task.data and not os.path.exists(task.data["gate"]):
        await asyncio.sleep(0.01)
    chat = ctx.chat(task.messages)
    await chat.generate()
    return chat.experience(reward=float(ctx.sample == 0))

async def replay(task, ctx):
    chat = ctx.chat(task.messages)
    await chat.generate()
    return chat.experience(reward=float(task.data[{MODELS}[ctx.sample]]["is_correct"]))
"""


@pytest.fixture
def start(rig, tmp_path):
    (tmp_path / "code.py").write_text(CODE)

    def start_(rows=({}, {}, {}), steps=5, colocate=False, **plan):
        held_out = write_jsonl(tmp_path / "held.jsonl", [{"prompt": "held out"} | row for row in rows])
        return rig(
            tasks=write_jsonl(tmp_path / "train.jsonl", [{"prompt": "train"}] * 2 * steps),
            eval={"tasks": {"path": held_out, "n": 4, "batch_size": 2, "sampling": {"max_tokens": 3}}} | plan,
            training={"groups_per_step": 2, "max_staleness": 0},
            engine={"colocate": colocate},
            workflow="code.py:solve",
            scheduler={"retries": 0},
        )

    return start_


async def train(started):
    prompts = []
    async for step in started.run.reader().steps(timeout=120):
        prompts += [group.task.prompt for group in step.groups]
        await started.run.publish_weights(None, step=step.number, timeout=120)
        await step.ack()
    return prompts


async def test_evals_run_at_the_start_every_k_versions_and_at_the_end_and_are_never_trained_on(start):
    started = await start(every=2)
    assert await train(started) == ["train"] * 10

    found = await started.run.evaluations(timeout=120)
    assert [(e.name, e.version, e.versions) for e in found] == [("held", v, (v, v)) for v in (0, 2, 4, 5)]
    assert all(e.scored == 3 and e.metrics["response_tokens"] == 3 for e in found)
    assert found[0].line() == "held at version 0 (3 of 3 tasks): mean@4 0.250 +/- 0.000, pass@4 1.000 +/- 0.000"


async def test_the_final_eval_waits_for_the_trainer_and_a_new_feeder_does_not_repeat_it(start):
    started = await start(steps=1, at_start=False)
    step = await anext(started.run.reader().steps(timeout=120))
    assert "waits for the trainer" in await outstanding(started.config, started.store, final=True)
    await started.run.publish_weights(None, step=1)
    await step.ack()
    assert [e.versions for e in await started.run.evaluations(timeout=120)] == [(1, 1)]

    await started.kill_service("feeder")
    await started.store.control.evaluated_version.set(None)
    await started.start_service("feeder", run_feeder)
    assert [e.tasks for e in await started.run.evaluations(timeout=120)] == [3]
    assert await outstanding(started.config, started.store, final=True) is None


async def test_an_eval_does_not_hold_back_the_weights_that_its_engine_has_lost(start):
    started, weights = await start(at_start=False), {"w": np.ones(4, np.float32)}
    await started.run.publish_weights(weights, step=0)
    shutil.rmtree(started.config.dir / "weights")
    await started.live("engine")[0].kill()
    batch = await started.run.submit(tasks(1), kind="eval")
    await started.run.publish_weights(weights, step=0, timeout=120)
    assert (await batch.wait()).outcomes["evaluated"] == 1


async def test_an_eval_that_weights_overtake_is_labelled_with_both_versions(start, tmp_path):
    started = await start([{}, {"gate": str(tmp_path / "gate")}], steps=1, at_end=False, hold_weights=False)

    async def one_is_evaluated():
        return (await started.store.ledger()).outcomes["evaluated"]

    await eventually(one_is_evaluated)
    await train(started)
    assert (await started.run.evaluations(wait=False))[0].heading() == "held at version 0 (1 of 2 tasks, 1 pending)"
    (tmp_path / "gate").touch()
    assert (await started.run.evaluations(timeout=120))[0].heading() == "held at versions 0-1 (2 of 2 tasks)"


async def test_failed_tasks_are_shown_beside_the_score_and_not_counted_as_zero(start):
    started = await start([{}, {"fails": True}, {}])
    (found,) = await started.run.evaluations(timeout=120)
    assert (found.failed, found.scores["pass@4"].mean) == ({"dead": 1}, 1)
    assert "(2 of 3 tasks, 1 dead)" in found.line()


@pytest.mark.slow
async def test_colocated_engines_wake_for_the_final_eval_although_the_last_step_is_not_published(start):
    started = await start(steps=1, colocate=True, at_start=False)
    async for step in started.run.reader().steps(timeout=120):
        await step.ack()
    assert [(e.versions, e.scored) for e in await started.run.evaluations(timeout=120)] == [((0, 0), 3)]


def test_eval_takes_the_config_of_a_colocated_run(make_config):
    config = make_config(engine={"colocate": True}, training={"max_staleness": 0}, tasks="t.jsonl")
    assert not eval_config(config, None, False).engine.colocate


@pytest.mark.slow
async def test_an_eval_that_is_done_is_not_waited_for_after_redis_is_wiped(start, tmp_path):
    started = await start(steps=1)
    await started.run.evaluations(timeout=120)
    checkpoint = tmp_path / "run" / "explorer_meta.json"

    async def all_is_archived():
        return not json.loads(checkpoint.read_text())["open"]

    await eventually(all_is_archived)
    await started.store.client.call("DEL", *await started.store.client.keys())
    await started.run.status()  # Waits for the restore.
    assert [e.version for e in await started.run.evaluations(timeout=120)] == [0]


def by_enumeration(tasks, k, pick):
    values = [statistics.fmean(map(pick, itertools.combinations(rewards, k))) for rewards in tasks]
    return pytest.approx((statistics.fmean(values), statistics.stdev(values) / len(values) ** 0.5))


def test_scores_equal_the_mean_over_every_choice_of_k_samples():
    tasks = [[0, 0.5, 1, 1, -2, 0], [0] * 6, [1, 0.25, 0.25, 0, 0, 3], [1] * 7]
    found = {name: (value.mean, value.stderr) for name, value in score(tasks).items()}
    assert found.pop("mean@6") == by_enumeration(tasks, 1, max)
    picks = {"pass": lambda chosen: max(chosen) >= 1, "best": max, "worst": min}
    wanted = [(name, k) for name in picks for k in (1, 2, 4, 6) if k > 1 or name == "pass"]
    assert found == {f"{name}@{k}": by_enumeration(tasks, k, picks[name]) for name, k in wanted}


@pytest.mark.skipif(not SOLUTIONS.exists(), reason="needs GSM8K's labelled model solutions")
@pytest.mark.slow
async def test_pass_at_k_on_gsm8k_solutions_equals_what_their_labels_give(rig, tmp_path):
    (tmp_path / "code.py").write_text(CODE)
    runners = {"count": 1, "slots": 256}
    started = await rig(eval={"tasks": {"path": SOLUTIONS, "n": 4}}, workflow="code.py:replay", runners=runners)
    (found,) = await started.run.evaluations(timeout=120)

    labels = [[row[model]["is_correct"] for model in MODELS] for row in read_jsonl(SOLUTIONS)]
    assert found.scored == len(labels) == 660
    for k in (1, 2, 4):
        assert (found.scores[f"pass@{k}"].mean, found.scores[f"pass@{k}"].stderr) == by_enumeration(labels, k, any)
    print(found.scores)


def test_a_metrics_name_says_how_it_is_reduced():
    names = ("a", "a:mean", "a:sum", "a:min", "a:max", "a:last")
    assert list(reduce(dict.fromkeys(names, value) for value in (1, 6, 2)).values()) == [3, 3, 9, 1, 6, 2]
