"""The main job from end to end: prompts go in, and scored groups come out."""

import numpy as np
import pytest

from rollstream.engines.sim import expected
from tests.support.rig import tasks


async def test_groups_arrive_whole_with_the_tokens_that_the_engine_gave(rig):
    started = await rig(scheduler={"slice_size": 2})
    status = await started.roll(tasks(20, n=5))
    await started.run.end_of_data()
    groups = [group async for group in started.run.reader().groups()]

    assert (status.outcomes["delivered"], status.pending, status.closed) == (20, 0, "complete")
    assert sorted(group.task_id for group in groups) == sorted(f"q{index}" for index in range(20))
    for group in groups:
        assert [experience.sample for experience in group.experiences] == [0, 1, 2, 3, 4]
        for experience in group.experiences:
            ids, logprobs = expected(experience.prompt_ids, experience.seed, 8)
            assert np.array_equal(experience.response_ids, ids) and np.array_equal(experience.logprobs, logprobs)
    assert len({experience.seed for group in groups for experience in group.experiences}) == 100


async def test_a_step_has_rewards_and_advantages_aligned_to_tokens(rig):
    started = await rig(engine={"args": {"replies": ["4", "it is 5"]}}, reward="math")
    await started.roll(tasks(1, n=16, reference="4"))
    step = await anext(started.run.reader().steps())
    arrays = step.to_numpy()

    rewards = np.array([float(experience.response == "4") for experience in step.experiences])
    assert 0 < rewards.mean() < 1 and np.array_equal(arrays["rewards"], rewards)
    for row, advantage in enumerate((rewards - rewards.mean()) / rewards.std(ddof=1)):
        mask = arrays["action_mask"][row]
        assert np.array_equal(arrays["input_ids"][row][mask], step.experiences[row].response_ids)
        assert arrays["advantages"][row][mask] == pytest.approx(advantage, abs=1e-4)
        assert not arrays["advantages"][row][~mask].any()


async def test_groups_are_read_from_the_archive_once_they_have_left_redis(rig):
    started = await rig()
    await started.roll(tasks(10, n=2))
    await started.history.flush(timeout=60)

    assert await started.store.log.groups(0, 100) == {}
    assert (await started.store.ledger()).bytes == 0
    assert len((await anext(started.run.reader().steps())).groups) == 10
