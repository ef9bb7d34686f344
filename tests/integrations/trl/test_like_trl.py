"""Our GRPOTrainer against TRL's own: the same rows, the same arguments for rewards, and the same updates."""

import asyncio
import datetime
import math

import pytest

from tests.support.trl import Recording, largest_gap, logged, toy_dataset, toy_reward

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")]


def kinds(value):
    """Return the types in a value, with the keys of its maps."""
    if isinstance(value, dict):
        return {key: kinds(inner) for key, inner in value.items()}
    return [kinds(value[0])] if isinstance(value, list) and value else type(value)


async def plain(trl_trainer, options, **arguments):
    trainer = await asyncio.to_thread(trl_trainer, options, **arguments)
    await asyncio.to_thread(trainer.train)
    return trainer


@pytest.mark.parametrize("form", ["messages", "text", "stream"])
async def test_rewards_get_the_rows_and_the_arguments_that_trl_gives(trl_run, trl_trainer, form):
    dataset = toy_dataset(7, form != "text", day=lambda n: datetime.date(2020, 1, n + 1), extra=lambda n: {"a": [n]})
    rig = await trl_run(engine={"chat_template": "raw"} if form == "text" else {})
    options = {"max_steps": 6} if form == "stream" else {"max_steps": -1, "num_train_epochs": 2}
    dataset = dataset.to_iterable_dataset() if form == "stream" else dataset
    theirs, ours = Recording(), Recording()
    await plain(trl_trainer, options, reward_funcs=theirs, train_dataset=dataset)
    await rig.train(options, reward_funcs=ours, train_dataset=dataset)
    assert len(ours.calls) == 6 and kinds(ours.calls[0]) == kinds(theirs.calls[0])
    for name in ("prompts", "number", "day", "extra"):
        assert [sorted(map(repr, c)) for c in ours.column(name)] == [sorted(map(repr, c)) for c in theirs.column(name)]
    ledger = await rig.store.ledger()
    assert (ledger.submitted, ledger.weights_step, ledger.acked) == (12, 6, 6)


@pytest.mark.parametrize(
    "options",
    [
        {"beta": 0.1, "reward_weights": [1.0, 3.0], "temperature": 0.7, "pad_to_multiple_of": 16},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "mask_truncated_completions": False}
        | {"gradient_accumulation_steps": 2, "steps_per_generation": 1, "use_vllm": True},
        {"gradient_accumulation_steps": 2, "steps_per_generation": 3, "max_steps": 3, "learning_rate": 1e-2}
        | {"shuffle_dataset": False, "num_iterations": 1},
    ],
    ids=["kl", "two steps in an update", "updates across steps"],
)
async def test_the_same_completions_give_the_same_weights(trl_run, trl_trainer, tiny_model, options):
    from tests.support.tiny import load_tiny_model

    options = {"optim": "sgd", "learning_rate": 0.1} | options
    temperature = options.get("temperature", 1.0)
    rig, seen = await trl_run(sampling={"temperature": temperature}), Recording()
    ours = await rig.train(options, reward_funcs=[seen, toy_reward], train_dataset=toy_dataset())
    calls = iter(seen.calls)

    def replay(prompts, trainer):
        call = next(calls)
        ids = trainer._tokenize_prompts(call["prompts"])[0]
        return {"prompt_ids": ids, "completion_ids": call["completion_ids"], "logprobs": None, "wanted": call["wanted"]}

    arguments = {"reward_funcs": [Recording(), toy_reward], "train_dataset": toy_dataset(), "rollout_func": replay}
    theirs = await plain(trl_trainer, options | {"use_vllm": False}, **arguments)
    assert largest_gap(ours.model, theirs.model) < 1e-5 < 1e-3 < largest_gap(ours.model, load_tiny_model(tiny_model))
    assert logged(ours, "reward") == pytest.approx(logged(theirs, "reward"))
    assert max(logged(ours, "sampling/sampling_logp_difference/max")) < 1e-4


async def test_a_reward_model_and_an_async_function_score_and_padding_reaches_no_function(
    trl_run, tiny_model, tmp_path, caplog
):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    AutoModelForSequenceClassification.from_pretrained(tiny_model, num_labels=1).save_pretrained(tmp_path / "judge")
    AutoTokenizer.from_pretrained(tiny_model).save_pretrained(tmp_path / "judge")
    numbers = []

    async def waiting(number, log_extra, **_):
        numbers.append(number)
        log_extra("number", number)
        return [2.0] * len(number)

    # The second prompt does not fit the model's context, so its task dies.
    dataset = toy_dataset(4).map(
        lambda row, n: {"prompt": [{"role": "user", "content": "a" * 600}]} if n == 1 else row, True
    )
    options = {"shuffle_dataset": False, "log_completions": True}
    rig = await trl_run()
    trainer = await rig.train(options, reward_funcs=[str(tmp_path / "judge"), waiting], train_dataset=dataset)
    assert [sorted(each) for each in numbers] == [[0] * 4, [2] * 4 + [3] * 4]
    assert logged(trainer, "rewards/waiting/mean") == [2, 2] and logged(trainer, "rollout/groups_dead") == [1, 0]
    assert all(math.isfinite(value) and value for value in logged(trainer, "rewards/judge/std"))
    assert "step 1 lacks 1 task" in caplog.text


async def test_eval_dataset_is_sampled_from_the_present_weights(trl_run):
    rig, seen = await trl_run(training={"max_staleness": 1, "sync_every": 3}), Recording()
    options = {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 4, "eval_on_start": True}
    options |= {"num_generations_eval": 2, "per_device_eval_batch_size": 4, "learning_rate": 0.05}
    held_out = toy_dataset(3).map(lambda row: {"number": row["number"] + 100})
    trainer = await rig.train(options, reward_funcs=seen, train_dataset=toy_dataset(), eval_dataset={"held": held_out})
    evaluated = sorted(number for call in seen.column("number") for number in call if number >= 100)
    assert evaluated == sorted([100, 101, 102] * 2 * 3)
    assert len(logged(trainer, "eval_held_loss")) == len(logged(trainer, "eval_reward")) == 3
    assert max(logged(trainer, "eval_sampling/sampling_logp_difference/max")) < 1e-4
    assert max(logged(trainer, "sampling/sampling_logp_difference/max")) > 0.1
    assert "eval_reward" in await asyncio.to_thread(trainer.evaluate, held_out)
    assert "test_loss" in (await asyncio.to_thread(trainer.predict, held_out)).metrics


async def test_lora_goes_as_an_adapter(trl_run):
    from peft import LoraConfig

    rig = await trl_run(training={"max_staleness": 0, "weights": "adapter"})
    lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    options = {"beta": 0.1, "max_steps": 3, "learning_rate": 0.05}
    trainer = await rig.train(options, reward_funcs=Recording(), train_dataset=toy_dataset(), peft_config=lora)
    assert max(logged(trainer, "sampling/sampling_logp_difference/max")) < 1e-4 and logged(trainer, "kl")[-1] > 1e-3


@pytest.mark.parametrize("column", ["image", "images"])
async def test_images_reach_the_engine_the_forward_pass_and_the_rewards(trl_run, trl_trainer, tmp_path, column):
    from tests.support.vision import noise, tiny_llava

    def pictures(number):
        found = [noise(number * 2 + index, 20, 20).to_pil() for index in range(1 + number % 2)]
        return found[0] if column == "image" else found

    model, dataset = str(tiny_llava(tmp_path / "llava")), toy_dataset(4, **{column: pictures})
    rig, theirs, ours = await trl_run(engine={"model": model}), Recording(), Recording()
    await plain(trl_trainer, {"max_steps": 1}, model=model, reward_funcs=theirs, train_dataset=dataset)
    trainer = await rig.train({"beta": 0.1}, model=model, reward_funcs=ours, train_dataset=dataset)
    in_order = [
        sorted(zip(r.calls[0]["number"], r.calls[0]["prompts"], strict=True), key=lambda x: x[0])
        for r in (ours, theirs)
    ]
    assert in_order[0] == in_order[1] and kinds(ours.calls[0]).keys() == kinds(theirs.calls[0]).keys()
    # The gap that is left is the image token's probability, since the engine never samples it.
    assert max(logged(trainer, "sampling/sampling_logp_difference/mean")) < 0.03
    assert logged(trainer, "grad_norm")[0] > 0
