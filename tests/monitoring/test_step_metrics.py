"""`step.metrics`, which users hand to their experiment tracker."""

import numpy as np
import pytest

from rollstream import Task
from rollstream.client.step import Step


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
