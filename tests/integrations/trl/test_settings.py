"""Our GRPOTrainer honours a setting or refuses it."""

import random

import pytest

from rollstream.errors import InputError
from tests.support.command import write_config, write_jsonl
from tests.support.trl import Recording, toy_dataset

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("config", "options", "arguments", "message"),
    [
        ({"sampling": {"temperature": 0.5}}, {}, {}, "sampling.temperature is 0.5, and the trainer needs 1.0"),
        ({"sampling": {"max_tokens": 9}}, {}, {}, "sampling.max_tokens is 9, and the trainer needs 4"),
        ({"training": {"groups_per_step": 3}}, {}, {}, "training.groups_per_step is 3, and the trainer needs 2"),
        ({"tasks": ["a.jsonl", {"path": "a.jsonl", "n": 2}]}, {}, None, "tasks.1.n is 2, and the trainer needs 4"),
        ({"tasks": {"path": "a.jsonl", "sampling": {"top_p": 0.5}}}, {}, None, "tasks.sampling.top_p is 0.5"),
        ({"tasks": "a.jsonl"}, {}, {}, "both train_dataset and the run's config"),
        ({"tasks": "a.jsonl"}, {"max_steps": -1}, None, "needs max_steps"),
        ({"pipeline": {"advantage": "rloo"}}, {}, {}, "pipeline.advantage would have no effect"),
        ({}, {"generation_kwargs": {"num_beams": 2}}, {}, "no generation_kwargs..num_beams"),
        ({}, {"generation_kwargs": {"temperature": 2}}, {}, "ignores a temperature"),
        ({}, {"vllm_structured_outputs_regex": "a+"}, {}, "vllm_structured_outputs_regex"),
        ({}, {}, {"environment_factory": object}, "environment_factory"),
        ({}, {}, {"rollout_func": print}, "rollout_func"),
    ],
)
def test_a_clash_is_refused_before_anything_starts(trl_trainer, tmp_path, config, options, arguments, message):
    write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a"}])
    arguments = {} if arguments is None else {"train_dataset": toy_dataset(2)} | arguments
    with pytest.raises(InputError, match=message):
        trl_trainer(options, run=write_config(tmp_path, **config), reward_funcs=Recording(), **arguments)
    assert not (tmp_path / "runs").exists()


def test_the_settings_of_trls_own_engines_are_named_as_unused(trl_trainer, tmp_path, caplog):
    options = {"use_vllm": True, "vllm_mode": "server", "vllm_gpu_memory_utilization": 0.5}
    trainer = trl_trainer(options, run=write_config(tmp_path), reward_funcs=Recording(), train_dataset=toy_dataset(2))
    assert "no effect: vllm_gpu_memory_utilization, vllm_mode" in caplog.text and trainer.args.use_vllm


def test_evaluate_is_refused_under_colocate(trl_trainer, tmp_path):
    path = write_config(tmp_path, engine={"colocate": True}, training={"max_staleness": 0})
    trainer = trl_trainer(run=path, reward_funcs=Recording(), train_dataset=toy_dataset(2))
    with pytest.raises(InputError, match="engines sleep"):
        trainer.evaluate(toy_dataset(2))


@pytest.mark.system
def test_evaluate_leaves_a_stopped_run_alone(trl_trainer, tmp_path):
    path = write_config(tmp_path, engine={"kind": "transformers"})
    trainer = trl_trainer(run=path, reward_funcs=Recording(), train_dataset=toy_dataset(2))
    assert trainer.evaluate(toy_dataset(2))["eval_sampling/sampling_logp_difference/max"] < 1e-4
    assert not list((tmp_path / "runs").iterdir())


async def test_a_run_that_is_up_must_sample_and_render_as_trl_would(trl_run, tiny_model):
    from transformers import AutoTokenizer

    rig, usual = await trl_run(), {"reward_funcs": Recording(), "train_dataset": toy_dataset()}
    with pytest.raises(InputError, match=r"is up with .* engine\.chat_template is null, and the trainer needs .raw"):
        await rig.train(**usual | {"train_dataset": toy_dataset(conversational=False)})
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    tokenizer.chat_template = tokenizer.chat_template.replace("assistant", "helper")
    with pytest.raises(InputError, match=r"the run has .*assistant.* where TRL has .*helper"):
        await rig.train(processing_class=tokenizer, **usual)


async def test_a_bad_row_or_one_that_changes_is_refused(trl_run):
    def at_random(rows):
        return rows | {"prompt": [[{"role": "user", "content": str(random.random())}] for _ in rows["prompt"]]}

    rig, options = await trl_run(), {"shuffle_dataset": False, "max_steps": 20}
    with pytest.raises(InputError, match="no longer has the prompt that was sampled"):
        await rig.train(options, reward_funcs=Recording(), train_dataset=toy_dataset().with_transform(at_random))
    rig = await trl_run(name=f"{rig.config.name}b", dir=rig.config.dir.with_name("other"))
    dataset = toy_dataset().map(lambda row: {"prompt": []} if row["number"] == 21 else row)
    with pytest.raises(InputError, match="row 21 of train_dataset cannot be used"):
        await rig.train(options, reward_funcs=Recording(), train_dataset=dataset)
