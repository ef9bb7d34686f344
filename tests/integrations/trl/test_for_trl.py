"""Training from a run with the real TRL, unmodified, on a real engine."""

import asyncio
import math
import re
import runpy
import sys
from statistics import mean

import pytest

import rollstream as rs
from rollstream.errors import InputError
from tests.support.toy import EXAMPLES, WANTED, toy_tasks, unrewarded

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")]


@pytest.fixture
def trained(toy_rig, tiny_model, tmp_path):
    """An async function that starts a run with the given tasks, and returns it with a function that trains on it."""

    def train(path, resume=None, reward_funcs=(), callbacks=(), **options):
        from trl import GRPOConfig, GRPOTrainer

        defaults = {"num_generations": 8, "per_device_train_batch_size": 16, "gradient_accumulation_steps": 2}
        defaults |= {"learning_rate": 1e-3, "lr_scheduler_type": "constant", "logging_steps": 1, "max_steps": 100}
        quiet = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "disable_tqdm": True}
        with rs.connect(path) as run:
            args = GRPOConfig(str(tmp_path / "trl"), **defaults | quiet | options)
            ours = run.for_trl(reward_funcs=reward_funcs, callbacks=callbacks)
            trainer = GRPOTrainer(str(tiny_model), args=args, **ours)
            trainer.train(resume_from_checkpoint=resume)
        return trainer.state

    async def start(*batches, **settings):
        started = await toy_rig(**{"training": {"groups_per_step": 4, "max_staleness": 0}} | settings)
        path = started.path
        for batch in batches:
            await started.run.submit(batch)
        await started.run.end_of_data()
        return started, lambda **options: asyncio.to_thread(train, path, **options)

    return start


async def test_it_learns_from_our_rewards_resumes_exactly_and_stops_with_the_data(trained, tmp_path):
    seen = []

    def watching(prompts, completions, reference, task_id, **_):
        assert [WANTED[prompt[0]["content"]] for prompt in prompts] == reference
        seen.append(list(dict.fromkeys(task_id)))
        return [0.0] * len(completions)

    rig, train = await trained(toy_tasks(4 * 39 + 1))
    await train(max_steps=7, save_steps=5, reward_funcs=[watching])
    assert (await rig.store.ledger()).weights_step == 7
    del seen[5:]
    state = await train(resume=str(tmp_path / "trl" / "checkpoint-5"), reward_funcs=[watching])
    assert [task for step in seen for task in step] == [f"q{index}" for index in range(4 * 39 + 1)]
    assert state.global_step == (await rig.store.ledger()).weights_step == 40
    rewards = [entry["rewards/rollstream/mean"] for entry in state.log_history if "reward" in entry]
    assert rewards[0] < 0.35 and mean(rewards[-5:]) > 0.8

    # A new trainer that cannot learn has a flat curve. Replayed, the run's rollouts would pass 0.5 by these steps.
    assert mean(rewards[15:20]) > 0.5
    state = await train(learning_rate=0, max_steps=20, save_strategy="no")
    flat = [entry["rewards/rollstream/mean"] for entry in state.log_history if "reward" in entry]
    assert len(flat) == 20 and mean(flat[-5:]) < 0.35


async def test_a_checkpoint_that_another_callback_asks_for_resumes_after_its_own_step(trained, tmp_path):
    from transformers import TrainerCallback

    class Preempted(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3:
                control.should_save = control.should_training_stop = True

    def watching(completions, task_id, **_):
        seen.extend(dict.fromkeys(task_id))
        return [0.0] * len(completions)

    seen = []
    _, train = await trained(toy_tasks(16))
    await train(save_steps=2, reward_funcs=[watching], callbacks=[Preempted()])
    await train(resume=str(tmp_path / "trl" / "checkpoint-3"), reward_funcs=[watching])
    assert seen == [f"q{index}" for index in range(16)]


async def test_a_step_that_is_all_filtered_gets_no_update(trained):
    batches = [unrewarded(4), toy_tasks(4), unrewarded(4), unrewarded(4), toy_tasks(4), unrewarded(4)]
    rig, train = await trained(*batches, training={"max_staleness": 0}, pipeline={"operators": ["zero_variance"]})
    state = await train()
    assert state.global_step == 2 and (await rig.store.ledger()).acked == 6
    assert all(math.isfinite(entry["loss"] + entry["reward"]) for entry in state.log_history if "reward" in entry)


async def test_settings_that_would_train_on_the_wrong_thing_are_refused(trained):
    _, train = await trained(toy_tasks(4))
    for options, message in [
        ({"temperature": 0.5}, "sampled at temperature 1.0"),
        ({"num_generations": 4}, "has 8 samples"),
        ({"gradient_accumulation_steps": 1}, "generation_batch_size"),
    ]:
        with pytest.raises(InputError, match=message):
            await train(**options)


async def test_a_group_with_images_is_refused(trained, tmp_path):
    (tmp_path / "ops.py").write_text(
        "import rollstream as rs, PIL.Image\n"
        "def add(group):\n"
        "    group.experiences[-1].media = (rs.image(PIL.Image.new('RGB', (8, 8))),)\n"
        "    return group\n"
    )
    _, train = await trained(toy_tasks(4), pipeline={"operators": ["ops.py:add"]})
    with pytest.raises(InputError, match="has images, and for_trl would train without their pixels"):
        await train()


async def test_each_rule_of_sampling_that_trl_does_not_apply_is_warned_of_once(trained, tmp_path, caplog):
    (tmp_path / "pick.py").write_text(
        "async def pick(task, ctx):\n"
        "    chat = ctx.chat(task.messages)\n"
        "    await chat.generate(choices=['1', 'a'], ignore_eos=False)\n"
        "    one = chat.experience()\n"
        "    one.input_arrays = {'routed_experts': one.tokens[1:, None, None]}\n"
        "    return one\n"
    )
    _, train = await trained(toy_tasks(8), workflow="pick.py:pick", sampling={"min_p": 0.1})
    assert (await train()).global_step == 2
    assert re.findall("sampled under (.*?), and TRL", caplog.text) == ["a constraint", "min_p"]
    assert caplog.text.count("TRL does not replay expert routes") == 1


async def test_the_example_scripts_work_together(toy_rig, monkeypatch, capsys):
    reward = f"{EXAMPLES / 'reward.py'}:answers_first"
    rig = await toy_rig(reward=reward, training={"groups_per_step": 2, "max_staleness": 0})
    path = rig.path
    for script, *arguments in [("produce.py", "1"), ("produce.py", "1"), ("train_trl.py",), ("consume.py",)]:
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", [script, str(path), *arguments])
        await asyncio.to_thread(runpy.run_path, EXAMPLES / script)
    ledger = await rig.store.ledger()
    assert len(capsys.readouterr().out.splitlines()) == ledger.submitted == 2 * ledger.weights_step > 0
