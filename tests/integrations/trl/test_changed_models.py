"""Our GRPOTrainer with a tokenizer or a model that the script has changed, and with each kind of adapter."""

import asyncio

import pytest

from rollstream.errors import InputError
from rollstream.integrations.settings import check_running
from tests.support.command import write_config, write_jsonl
from tests.support.trl import Recording, logged, toy_dataset

pytestmark = pytest.mark.slow

GAP = "sampling/sampling_logp_difference/max"
MANY = {"per_device_train_batch_size": 64, "max_completion_length": 16, "max_steps": 1}
"""Enough tokens that a given one of the 48 is sure to be among them."""


@pytest.fixture
def tokenizer(tiny_model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(tiny_model)


@pytest.mark.system
def test_a_started_run_has_the_scripts_template_and_end_token(trl_trainer, tokenizer, tmp_path):
    tokenizer.eos_token, seen = "<|im_start|>", Recording()
    tokenizer.chat_template = tokenizer.chat_template.replace("assistant", "helper")
    path = write_config(tmp_path, engine={"kind": "transformers"})
    trl_trainer(MANY, run=path, processing_class=tokenizer, reward_funcs=seen, train_dataset=toy_dataset()).train()
    (completions,), end = seen.column("completion_ids"), tokenizer.eos_token_id
    assert any(ids[-1] == end for ids in completions) and not any(end in ids[:-1] for ids in completions)


async def test_engines_that_pass_the_trainers_end_token_are_refused(trl_run, tokenizer):
    rig, tokenizer.eos_token = await trl_run(sampling={"max_tokens": 16}), "<|im_start|>"
    with pytest.raises(InputError, match=r"go on after '<\|im_start\|>'"):
        await rig.train(MANY, processing_class=tokenizer, reward_funcs=Recording(), train_dataset=toy_dataset())


def test_resized_embeddings_are_refused_before_anything_starts(trl_trainer, tiny_model, tmp_path):
    from tests.support.tiny import load_tiny_model

    (model := load_tiny_model(tiny_model)).resize_token_embeddings(50, mean_resizing=False)
    path = write_config(tmp_path, engine={"kind": "transformers"})
    with pytest.raises(InputError, match=r"has 50 tokens, .* has 48: save the model"):
        trl_trainer(model=model, run=path, reward_funcs=Recording(), train_dataset=toy_dataset(2))


def test_without_a_data_set_trl_knows_the_token_that_ends_a_turn(trl_trainer, tokenizer, tmp_path):
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|im_start|>{% endfor %}"
    path = write_config(tmp_path, tasks=str(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a"}])))
    ours = trl_trainer(run=path, processing_class=tokenizer)
    theirs = trl_trainer(processing_class=tokenizer, reward_funcs=Recording(), train_dataset=toy_dataset(2))
    assert set(ours.eos_token_ids) == set(theirs.eos_token_ids) == {1, 2}


async def test_a_template_variable_that_is_named_like_a_secret_is_no_clash(trl_run):
    import rollstream as rs

    rig = await trl_run(engine={"chat_template": "raw", "chat_template_kwargs": {"bos_token": ""}})

    def check():
        with rs.connect(rig.path) as run:
            check_running(run, {"engine.chat_template_kwargs.bos_token": ""}, "the trainer")

    await asyncio.to_thread(check)


@pytest.mark.system
async def test_a_resume_on_another_day_takes_the_prompts_that_have_the_earlier_date(
    trl_run, tokenizer, tmp_path, monkeypatch
):
    from transformers.utils import chat_template_utils

    class Then(chat_template_utils.datetime):
        day_of_month = 1

        @classmethod
        def now(cls):
            return cls(2020, 1, cls.day_of_month)

    monkeypatch.setattr(chat_template_utils, "datetime", Then)
    tokenizer.chat_template = "{{ strftime_now('%d') }}" + tokenizer.chat_template
    (template := tmp_path / "dated.jinja").write_text(tokenizer.chat_template)
    rig, options = await trl_run(engine={"chat_template": str(template)}), {"save_strategy": "steps", "save_steps": 1}
    usual = {"processing_class": tokenizer, "reward_funcs": Recording(), "train_dataset": toy_dataset()}
    await rig.train(options, **usual)
    Then.day_of_month = 2
    assert (await rig.train(options, resume=str(tmp_path / "trl" / "checkpoint-1"), **usual)).state.global_step == 2


@pytest.mark.parametrize(
    ("lora", "weights"), [({}, "adapter"), ({"use_dora": True}, None), ({"modules_to_save": ["norm"]}, None)]
)
def test_only_plain_lora_goes_as_an_adapter_by_default(trl_trainer, tmp_path, lora, weights):
    from peft import LoraConfig

    arguments = {"peft_config": LoraConfig(r=4, target_modules=["q_proj"], **lora), "train_dataset": toy_dataset(2)}
    trainer = trl_trainer(run=write_config(tmp_path), reward_funcs=Recording(), **arguments)
    assert trainer._source._defaults.get("training.weights") == weights


@pytest.mark.system
async def test_other_adapters_are_merged(trl_run):
    from peft import LoraConfig

    rig = await trl_run()
    for kind in ({"use_dora": True}, {"modules_to_save": ["norm"]}):
        lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **kind)
        options = {"beta": 0.1, "learning_rate": 0.05}
        trainer = await rig.train(options, reward_funcs=Recording(), train_dataset=toy_dataset(), peft_config=lora)
        assert max(logged(trainer, GAP)) < 1e-4 and logged(trainer, "kl")[-1] > 1e-3
