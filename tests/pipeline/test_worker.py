"""The pipeline worker, which takes groups from the results stream to their outcomes."""

import asyncio

import pytest

from rollstream.pipeline.service import run_pipeline
from rollstream.wire import Task
from rollstream.wire.journal import Outcome
from tests.support.command import in_background, read_jsonl
from tests.support.rig import tasks
from tests.support.waiting import eventually

MIXED = {"engine": {"args": {"replies": ["4", "5"]}}, "reward": "math"}


async def outcomes(started):
    return {r.task_id: r for r in await started.store.log.records(0, 1000) if isinstance(r, Outcome)}


async def retry_dead(started):
    assert await started.store.batches.retry([dead.seq for dead in await started.store.batches.dead()])

    async def settled():
        return not (await started.store.ledger()).pending

    await eventually(settled)


async def test_summaries_keep_the_rewards_from_before_shaping_and_filtered_groups_have_them_too(rig):
    shape = {"use": "shape", "args": {"key": "response_tokens", "weight": -1}}
    started = await rig(**MIXED, pipeline={"operators": [shape, "pass_rate", "zero_variance"], "save_raw": True})
    hard = Task(id="hard", prompt="?", reference="6", n=16, taskset="set", row=7)
    await started.roll([hard, *tasks(1, n=16, reference="4")])
    found, (group,) = await outcomes(started), await started.delivered()
    right = [float(experience.response == "4") for experience in group.experiences]

    assert (found["hard"].outcome, found["hard"].reason) == ("filtered", "zero_variance")
    summary = found["hard"].summary
    assert (summary.rewards, summary.taskset, summary.row, summary.metrics["none_pass"]) == ([0] * 16, "set", 7, 1)
    assert [experience.reward for experience in group.experiences] == [reward - 2 for reward in right]
    assert (found["q0"].summary.rewards, found["q0"].summary.metrics["pass_rate"]) == (right, sum(right) / 16)

    (file,) = (started.config.dir / "raw").iterdir()
    raw = {row["task"]["id"]: row["experiences"] for row in read_jsonl(file)}
    assert set(raw) == {"hard", "q0"} and [experience["reward"] for experience in raw["q0"]] == right
    assert raw["q0"][0]["response_ids"] == group.experiences[0].response_ids.tolist()

    async def operator_stats():
        (process,) = [process for process in await started.store.registry.processes() if process.role == "pipeline"]
        return process.detail["operators"]["grpo"]["groups"] and process.detail["operators"]["zero_variance"]

    assert (stats := await eventually(operator_stats)).pop("seconds") > 0
    assert stats == {"groups": 2, "filtered": 1, "errors": 0}


async def test_evaluations_pass_no_operator(rig):
    started = await rig(**MIXED, pipeline={"operators": ["zero_variance"]})
    assert (await started.roll(tasks(2, reference="4"), kind="eval")).outcomes["evaluated"] == 2


async def test_an_operator_that_fails_dead_letters_its_group_and_a_retry_generates_nothing(rig, user_code, tmp_path):
    user_code("""
        async def solve(task, ctx):
            calls("samples")
            chat = ctx.chat(task.messages)
            await chat.generate()
            return chat.experience(reward=1)

        def check(group, mark):
            if not (HERE / "mended").exists():
                match group.task_id:
                    case "q0": raise KeyError("lost\\ud800")
                    case "q1": return True
                    case "q2": sys.exit(3)
                    case "q3":
                        while True: time.sleep(0.01)
            group.experiences[0].info["mark"] = mark
            return None if group.task_id == "q5" else group
    """)
    pipeline = {"operators": [{"use": "mine.py:check", "args": {"mark": 5}}], "advantage": None, "timeout": 0.5}
    started = await rig(workflow="mine.py:solve", pipeline=pipeline)
    await started.roll(tasks(6, n=2))
    found = await outcomes(started)

    assert [found[f"q{index}"].reason.removeprefix("operator 'check' failed: ") for index in range(6)] == [
        "KeyError: 'lost\\ud800'",
        "it returned True, not the group or None",
        "it called sys.exit(3)",
        "timed out after 0.5 s",
        "",
        "check",
    ]
    assert "mine.py" in found["q0"].traceback
    (tmp_path / "mended").touch()
    await retry_dead(started)
    firsts = [group.experiences[0] for group in await started.delivered()]
    assert [(first.info, first.advantage) for first in firsts] == [({"mark": 5}, None)] * 5
    assert (tmp_path / "samples").stat().st_size == 12


async def test_an_inline_reward_that_fails_costs_no_generation_and_is_never_a_zero(rig, user_code, tmp_path):
    user_code("""
        def grade(response, task):
            if not (HERE / "mended").exists():
                if task.id == "q0" or (task.id == "q1" and calls("flaky") == 1):
                    raise ValueError("no")
                if task.id == "q2":
                    return "1"
            return 1
    """)
    started = await rig(reward="mine.py:grade")
    status = await started.roll(tasks(3))

    assert {dead.task_id: dead.reason for dead in await started.store.batches.dead()} == {
        "q0": "reward 'grade' failed on sample 0: ValueError: no",
        "q2": "reward 'grade' failed on sample 0: it returned '1', not a number or a dict of numbers",
    }
    assert status.metrics["reward"] == 1
    (tmp_path / "mended").touch()
    await retry_dead(started)
    assert (len(await started.delivered()), await started.store.client.counter("slices")) == (3, 3)


async def test_an_inline_reward_that_never_returns_is_a_scoring_failure(rig, user_code):
    user_code("""
        def grade(response, task):
            while True: time.sleep(0.01)
    """)
    started = await rig(reward={"use": "mine.py:grade", "timeout": 0.1, "retries": 0})
    await started.roll(tasks(1))
    assert (await outcomes(started))["q0"].reason == "reward 'grade' failed on sample 0: timed out after 0.1 s"


async def test_a_judge_and_an_operator_reach_auxiliary_models(rig, user_code):
    user_code("""
        def teach(group, models):
            for experience in group.experiences:
                logprobs = models["judge"].score(experience.tokens)
                experience.arrays["teacher"] = logprobs[experience.prompt_length - 1 :]
            return group
    """)
    replies = {"judge": "A score: 2 would be harsh.\n**Score:** 7", "mute": "Fine."}
    started = await rig(
        models={name: {"kind": "sim", "args": {"replies": [reply]}} for name, reply in replies.items()},
        reward={"later": "judge", "now": {"use": "judge", "where": "inline"}},
        pipeline={"operators": ["mine.py:teach"]},
    )
    mute = Task(id="mute", prompt="?", reward_args={"model": "mute"})
    await started.roll([*tasks(1), Task(id="inline", prompt="?", reward="now"), mute])

    experiences = [group.experiences[0] for group in await started.delivered()]
    assert [(experience.reward, len(experience.arrays["teacher"])) for experience in experiences] == [(0.7, 8)] * 2
    assert "the judge gave no `Score: N`" in (await outcomes(started))["mute"].reason


async def test_workers_share_the_stream_and_a_dead_ones_groups_go_to_another(rig, user_code, fast_takeover, tmp_path):
    user_code("""
        async def wait(group):
            calls("begun")
            while not (HERE / "go").exists():
                await asyncio.sleep(0.01)
            return group
    """)
    started = await rig(pipeline={"operators": ["mine.py:wait"], "max_groups": 3})
    batch = await started.run.submit(tasks(40))
    await eventually(lambda: (tmp_path / "begun").exists())
    for name in ("second", "third"):
        await started.start_service(name, run_pipeline)
    await started.kill_service("pipeline")
    (tmp_path / "go").touch()

    assert (await batch.wait(timeout=120)).outcomes["delivered"] == 40
    assert sorted(group.task_id for group in await started.delivered()) == sorted(f"q{index}" for index in range(40))


@pytest.mark.slow
async def test_a_group_that_crashes_the_worker_ends_as_dead_and_takes_no_other_along(rig, user_code, tmp_path):
    user_code("""
        def crash(group):
            if group.task_id == "q2":
                os._exit(1)
            return group
    """)
    started = await rig()
    await started.kill_service("pipeline")
    batch = await started.run.submit(tasks(6))

    async def ledger(field, value):
        return getattr(await started.store.ledger(), field) == value

    await eventually(lambda: ledger("scoring", 6))
    (tmp_path / "run.yaml").write_text(started.config.model_dump_json())
    command = ("pipeline", tmp_path / "run.yaml", "pipeline.operators=[mine.py:crash]")
    worker, crashes, done = in_background(*command, log=tmp_path / "log"), 0, asyncio.ensure_future(batch.wait())
    try:
        while await eventually(lambda: done.done() or worker.poll()) and not done.done():  # noqa: B023
            assert (crashes := crashes + 1) <= 4, (tmp_path / "log").read_text()
            worker = in_background(*command, log=tmp_path / "log")
    finally:
        worker.kill()
        worker.wait()
        done.cancel()

    assert done.result().outcomes["delivered"] == 5
    assert (await outcomes(started))["q2"].reason.startswith("4 pipeline workers died on it")


async def test_a_group_that_an_operator_leaves_unreadable_is_dead_and_not_delivered(rig, user_code):
    user_code("""
        def advantage(group):
            for one in group.experiences:
                match group.task_id:
                    case "q0": one.advantage = one.logprobs
                    case "q1": one.arrays["teacher"] = one.logprobs.tolist()
                    case "q2": one.mask = one.action_mask[1:]
            return group
    """)
    started = await rig(pipeline={"advantage": "mine.py:advantage"})
    await started.roll(tasks(4))
    found = await outcomes(started)

    assert [found[f"q{index}"].outcome for index in range(4)] == ["dead", "dead", "dead", "delivered"]
    assert "advantage" in found["q0"].reason and "arrays" in found["q1"].reason and "mask" in found["q2"].reason
    assert [group.task_id for group in await started.delivered()] == ["q3"]


@pytest.mark.parametrize("where", ["inline", "pipeline"])
async def test_a_metric_may_be_a_truth_value(rig, user_code, where):
    user_code("""
        def grade(response, task, experience):
            experience.metrics["said"] = bool(response)
            return 1
    """)
    started = await rig(reward={"use": "mine.py:grade", "where": where})
    await started.roll(tasks(1))
    assert [group.experiences[0].metrics for group in await started.delivered()] == [{"said": 1}]
