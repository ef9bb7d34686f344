"""Resuming our GRPOTrainer from TRL's checkpoints."""

import random
import shutil

import pytest

from rollstream.errors import InputError
from tests.support.trl import Recording, largest_gap, logged, toy_dataset

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("saved", [4, 6], ids=["between steps", "within a step"])
async def test_a_resumed_trainer_ends_with_the_same_weights(trl_run, tmp_path, saved):
    """A step is four updates, in two iterations. The rewards of step 2 could not be had a second time."""
    noise, calls = random.Random(0), []

    def reward(completion_ids, number, **_):
        calls.append(sorted(set(number)))
        return [
            sum(ids) % 7 + (noise.random() if saved == 6 and len(calls) <= 2 and first else 0) for ids in completion_ids
        ]

    rig, first = await trl_run(), True
    options = {"steps_per_generation": 2, "num_iterations": 2, "max_steps": 12, "optim": "sgd", "learning_rate": 0.1}
    options |= {"save_strategy": "steps", "save_steps": 2, "beta": 0.1}
    whole = await rig.train(options, reward_funcs=reward, train_dataset=toy_dataset(8))
    before, first = list(calls), False
    calls.clear()
    for later in range(saved + 4, 13, 2):
        shutil.rmtree(tmp_path / "trl" / f"checkpoint-{later}")
    (tmp_path / "trl" / f"checkpoint-{saved + 2}" / "trainer_state.json").write_text('{"global_st')

    resumed = await rig.train(options, resume=True, reward_funcs=reward, train_dataset=toy_dataset(8))
    assert calls == before[{4: 1, 6: 2}[saved] :] and largest_gap(whole.model, resumed.model) == 0
    assert logged(resumed, "loss") == logged(whole, "loss")

    done = await rig.train(options, resume=True, reward_funcs=reward, train_dataset=toy_dataset(8))
    assert done.state.global_step == 12 and largest_gap(whole.model, done.model) == 0
    longer = await rig.train(
        options | {"max_steps": 16}, resume=True, reward_funcs=reward, train_dataset=toy_dataset(8)
    )
    assert longer.state.global_step == 16 and sorted(calls[-2] + calls[-1]) == list(range(8))


@pytest.mark.system
async def test_a_resume_with_other_rows_or_of_another_trainers_checkpoint_is_refused(trl_run, trl_trainer, tmp_path):
    rig, options = await trl_run(), {"save_strategy": "steps", "save_steps": 1}
    await rig.train(options, reward_funcs=Recording(), train_dataset=toy_dataset())
    first = str(tmp_path / "trl" / "checkpoint-1")
    other = toy_dataset().map(lambda _: {"prompt": [{"role": "user", "content": "b"}]})
    with pytest.raises(InputError, match="another generation batch 2 before"):
        await rig.train(options, resume=first, reward_funcs=Recording(), train_dataset=other)
    trl_trainer(options, reward_funcs=Recording(), train_dataset=toy_dataset()).train()
    with pytest.raises(InputError, match="not saved under rollstream"):
        await rig.train(options, resume=first, reward_funcs=Recording(), train_dataset=toy_dataset())


@pytest.mark.system
async def test_a_resume_is_exact_where_updates_lie_across_steps(trl_run, tmp_path):
    options = {"steps_per_generation": 3, "gradient_accumulation_steps": 2, "max_steps": 5, "optim": "sgd"}
    options |= {"learning_rate": 0.1, "save_strategy": "steps", "save_steps": 2, "max_completion_length": 32}
    rig = await trl_run(sampling={"max_tokens": 32})
    usual = {"reward_funcs": Recording(), "train_dataset": toy_dataset()}
    whole = await rig.train(options, **usual)
    resumed = await rig.train(options, resume=str(tmp_path / "trl" / "checkpoint-2"), **usual)
    assert largest_gap(whole.model, resumed.model) == 0
