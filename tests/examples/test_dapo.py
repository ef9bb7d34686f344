"""The DAPO example, and what `rollstream debug` shows of its operators."""

import runpy
from itertools import cycle
from pathlib import Path

import pytest

from rollstream.cli.handlers.debug import pick_task, run_here
from rollstream.config import load_config
from rollstream.errors import RollstreamError
from rollstream.wire import Task
from tests.support.rig import Rig
from tests.support.scripted import script

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
LONG_RIGHT, LONG_WRONG = "The answer here is 7", "The answer here is 8"


def dapo(*overrides):
    return load_config(EXAMPLES / "dapo" / "run.yaml", ["engine={kind: sim}", *overrides])


async def test_all_wrong_groups_are_replaced_and_the_penalty_counts_only_in_the_advantages(make_config, monkeypatch):
    replies = {"mixed": cycle(["7", LONG_RIGHT, "8", "8"]), "wrong": cycle(["8", LONG_WRONG])}
    script(monkeypatch, lambda prompt: next(replies["mixed" if "mixed" in prompt else "wrong"]))
    own = make_config()
    rig = await Rig(dapo(f"redis={own.redis}", f"dir={own.dir}", f"name={own.name}", "tasks=[]", "steps=null")).start()
    try:
        prompts = ["wrong", "mixed", "wrong", "mixed"]
        status = await rig.roll([Task(id=str(i), prompt=text, reference="7", n=4) for i, text in enumerate(prompts)])
        step = await anext(rig.run.reader().steps(60))
    finally:
        await rig.stop()
    assert sorted(group.task_id for group in step.groups) == ["1", "3"]
    assert status.metrics["reward"] == status.metrics["pass_rate"] == 0.25
    advantage = {experience.response: experience.advantage for experience in step.groups[0].experiences}
    assert advantage["7"] > advantage[LONG_RIGHT] > advantage["8"]


async def test_debug_shows_the_rewards_before_and_after_the_operators_or_what_filters_the_group(monkeypatch, capsys):
    async def debug(replies, *overrides):
        script(monkeypatch, lambda _: next(replies))
        config = dapo("tasks.n=2", "pipeline.advantage=dr_grpo", *overrides)
        task = pick_task(config, None, None, None)
        task.reference = "7"
        await run_here(config, task)
        return capsys.readouterr().out.partition("after the operators: ")[2].splitlines()

    assert await debug(cycle([LONG_RIGHT, "8"])) == [
        "delivered",
        "  sample 0: reward before 1, reward after 0.375, advantage 0.1875",
        "  sample 1: reward before 0, reward after 0, advantage -0.1875",
    ]
    assert await debug(cycle([LONG_WRONG, "8"])) == ["filtered by zero_variance, so a trainer would not get this group"]
    threshold = "pipeline.operators=[{use: threshold, args: {at_least: 1, drop: samples}}]"
    assert (await debug(cycle("78"), threshold))[2] == "  sample 1: reward before 0, filtered"
    with pytest.raises(RollstreamError, match="the group would be dead: operator 'shape' failed: sample 0 has no 'x'"):
        await debug(cycle("78"), "pipeline.operators.2.args.key=x")


@pytest.mark.slow
def test_clip_higher_leaves_a_gradient_where_the_usual_bound_leaves_none():
    import torch

    summed_loss = runpy.run_path(str(EXAMPLES / "grpo" / "train.py"))["summed_loss"]
    batch = {"action_mask": torch.ones(2, dtype=bool), "logprobs": torch.zeros(2), "advantages": torch.tensor([1, -1])}
    for high, gradient in ((0.2, [0, 0]), (0.28, [-1.25, 0])):
        logprobs = torch.tensor([1.25, 0.75]).log().requires_grad_()
        summed_loss(logprobs, batch, 0.2, high).backward()
        assert logprobs.grad.tolist() == pytest.approx(gradient)
