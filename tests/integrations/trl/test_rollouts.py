"""Our GRPOTrainer on what only a run has: stale groups, truncated sampling, its own tasks, episodes and routes."""

import re
from statistics import mean

import pytest

from tests.support.command import write_jsonl
from tests.support.toy import toy_tasks
from tests.support.trl import Recording, largest_gap, logged, toy_dataset, toy_reward

pytestmark = pytest.mark.slow

GAP = "sampling/sampling_logp_difference/max"
TURNS = """
async def turns(task, ctx):
    chat = ctx.chat(task.messages)
    for turn in range(1 + ctx.sample % 3):
        if turn:
            chat.add("user", "again")
        await chat.generate()
    return chat.experiences(float(ctx.sample % 2), per_turn=task.data["per_turn"])
"""


@pytest.mark.system
async def test_stale_groups_are_corrected_and_it_learns(trl_run):
    rig = await trl_run(training={"max_staleness": 2})
    options = {"num_generations": 8, "per_device_train_batch_size": 32, "max_steps": 70}
    trainer = await rig.train(options, reward_funcs=toy_reward, train_dataset=toy_dataset())
    rewards, staleness = logged(trainer, "reward"), logged(trainer, "rollout/staleness")
    assert mean(rewards[:3]) < 0.35 and mean(rewards[-5:]) > 0.8 and max(staleness) == 2
    lowest, highest = (logged(trainer, f"sampling/importance_sampling_ratio/{end}") for end in ("min", "max"))
    assert lowest[0] == pytest.approx(1, abs=1e-4) == highest[0] and min(lowest) < 0.8 and max(highest) > 1.2


async def test_the_correction_changes_the_update_of_a_stale_group(trl_run, toy_rig):
    rig, models = await trl_run(training={"max_staleness": 1, "sync_every": 2}), []
    for correct in (True, False):
        options = {"vllm_importance_sampling_correction": correct, "optim": "sgd", "learning_rate": 0.3}
        models.append((await rig.train(options, reward_funcs=Recording(), train_dataset=toy_dataset())).model)
    assert largest_gap(*models) > 1e-3


@pytest.mark.parametrize(
    ("options", "warned"),
    [({"top_k": 5, "top_p": 0.9}, []), ({"min_p": 0.3}, []), ({"repetition_penalty": 1.5}, ["repetition_penalty"])],
    ids=["top_k", "min_p", "penalty"],
)
async def test_sampling_comes_from_grpo_config_and_leaves_on_policy_ratios_at_one(trl_run, caplog, options, warned):
    rig = await trl_run()
    trainer = await rig.train(options, reward_funcs=Recording(), train_dataset=toy_dataset())
    sampled = {e.sampling for group in await rig.delivered() for e in group.experiences}
    assert len(sampled) == 1 and all(getattr(next(iter(sampled)), name) == value for name, value in options.items())
    for end in ("min", "max"):
        assert logged(trainer, f"sampling/importance_sampling_ratio/{end}") == pytest.approx([1, 1], abs=1e-3)
    assert re.findall("sampled under (.*?) from", caplog.text) == warned and min(logged(trainer, "grad_norm")) > 0


async def test_the_runs_tasks_reward_and_evals_serve_without_a_data_set(trl_run, tmp_path):
    rows = [{"id": task.id, "prompt": task.prompt, "answer": task.reference, "level": 3} for task in toy_tasks(5)]
    path, seen = str(write_jsonl(tmp_path / "toy.jsonl", rows)), Recording()
    rig = await trl_run(
        tasks={"path": path, "n": 4},
        reward="toy.py:reward",
        eval={"tasks": {"path": path, "name": "held"}, "every_steps": 2},
        training={"groups_per_step": 2, "max_staleness": 0},
    )
    trainer = await rig.train({"max_steps": 9, "reward_weights": [0.0]}, reward_funcs=seen)
    assert trainer.state.global_step == 3 and [len(call) for call in seen.column("task_id")] == [8, 8, 4]
    assert seen.calls[2]["prompts"][0] == [{"role": "user", "content": "1111"}] and seen.calls[2]["level"] == [3] * 4
    assert logged(trainer, "reward") == pytest.approx(logged(trainer, "rollout/reward"))
    assert logged(trainer, "eval_step") == [0, 2, 3] and len(logged(trainer, "eval_held/reward")) == 3


async def test_an_episode_of_several_experiences_trains_as_the_one_sequence_that_it_could_be(trl_run, tmp_path):
    (tmp_path / "turns.py").write_text(TURNS)
    trainers, seen = [], Recording()
    for per_turn in (False, True):
        rig = await trl_run(
            name=f"{tmp_path.name[-8:]}{per_turn}", dir=tmp_path / str(per_turn), workflow="turns.py:turns"
        )
        dataset = toy_dataset(per_turn=lambda _, flag=per_turn: flag)
        options = {"loss_type": "grpo", "optim": "sgd", "learning_rate": 0.1, "reward_weights": [0.0], "beta": 0.1}
        trainers.append(await rig.train(options, reward_funcs=seen, train_dataset=dataset))
    assert [len(group.experiences) for group in await rig.delivered()] == [1 + 2 + 3 + 1] * 4
    whole, split = trainers
    assert logged(split, "reward") == [0.5, 0.5] and max(logged(split, GAP)) < 1e-4 < min(logged(split, "grad_norm"))
    assert largest_gap(whole.model, split.model) < 1e-5
    roles = [[message["role"] for message in completion] for completion in seen.calls[-1]["completions"][:2]]
    assert roles == [["assistant"], ["assistant", "user", "assistant"]]


@pytest.mark.system
async def test_expert_routes_are_replayed(trl_run, tmp_path):
    from tests.support.experts import tiny_moe
    from tests.support.tiny import save_tiny_tokenizer

    tiny_moe().save_pretrained(folder := tmp_path / "moe")
    save_tiny_tokenizer(folder)
    gaps = []
    for routed in (False, True):
        engine = {"model": str(folder), "routed_experts": routed, "args": {"dtype": "bfloat16"}}
        rig = await trl_run(name=f"{tmp_path.name[-8:]}{routed}", dir=tmp_path / str(routed), engine=engine)
        options = {"per_device_train_batch_size": 64, "learning_rate": 0, "gradient_checkpointing": True}
        trainer = await rig.train(options, model=str(folder), reward_funcs=Recording(), train_dataset=toy_dataset())
        gaps.append(max(logged(trainer, GAP)))
    assert gaps[1] < 0.06 < gaps[0]


async def test_a_step_whose_tasks_all_fail_and_the_early_end_are_warned_of(trl_run, caplog):
    too_long = {"prompt": [{"role": "user", "content": "a" * 600}]}
    rig, dataset = await trl_run(), toy_dataset(4).map(lambda row: too_long if row["number"] < 2 else row)
    trainer = await rig.train({"shuffle_dataset": False}, reward_funcs=Recording(), train_dataset=dataset)
    assert trainer.state.global_step == 1
    assert "step 1 has no token to train on" in caplog.text and "ended, after 1 of 2 updates" in caplog.text
