"""The sources of weights that can be published, each checked by the logprobs that a real engine then gives."""

import asyncio
import json

import numpy as np
import pytest

import rollstream as rs
from rollstream.errors import InputError
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
async def served(toy_rig):
    return await toy_rig()


@pytest.fixture
def other(served, tmp_path):
    from transformers import AutoModelForCausalLM

    from tests.support.tiny import save_tiny_model

    return AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path / "other", seed=1))


async def sample(rig, n=2, **sampling):
    await rig.roll([rs.Task(prompt="hello", reference="", n=n, sampling=sampling)])
    return (await rig.delivered())[-1].experiences


async def assert_serves(rig, model):
    from tests.support.tiny import forward_logprobs

    for experience in await sample(rig):
        expected = forward_logprobs(model, experience.tokens, experience.prompt_length)
        np.testing.assert_allclose(experience.logprobs, expected, atol=1e-3)


def with_adapter(folder, **options):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    config = LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config).eval()


@pytest.mark.parametrize("form", ["model", "compiled", "state dict", "wrapped names", "numpy", "sharded folder"])
async def test_each_form_of_full_weights_reaches_the_engine(served, other, tmp_path, form):
    import torch

    other.save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    weights = {
        "model": lambda: other,
        "compiled": lambda: torch.compile(other, backend="eager"),
        "state dict": other.state_dict,
        "wrapped names": lambda: {f"module.{name}": tensor for name, tensor in other.state_dict().items()},
        "numpy": lambda: {name: tensor.numpy() for name, tensor in other.state_dict().items()},
        "sharded folder": lambda: str(tmp_path / "shards"),
    }[form]()
    await served.run.publish_weights(weights, step=1)
    await assert_serves(served, other)


async def test_the_model_may_change_as_soon_as_the_call_returns(served, other):
    import copy

    before = copy.deepcopy(other)
    publication = await served.run.publish_weights(other, step=1, wait=False)
    other.model.norm.weight.data.zero_()
    await publication.wait()
    await assert_serves(served, before)


async def test_a_live_adapter_is_merged_and_the_model_left_as_it_was(served, tiny_model):
    import torch

    model = with_adapter(tiny_model, modules_to_save=["norm"], use_rslora=True)
    model.base_model.model.model.norm.modules_to_save["default"].weight.data *= 1.5
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    await served.run.publish_weights(model, step=1)
    await assert_serves(served, model)
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())


async def test_a_saved_adapter_of_any_kind_is_merged(served, tiny_model, tmp_path):
    model = with_adapter(tiny_model, use_dora=True)
    with pytest.raises(InputError, match="publish that folder"):
        await served.run.publish_weights(model, step=1)
    model.save_pretrained(tmp_path / "adapter")
    await served.run.publish_weights(tmp_path / "adapter", step=1)
    await assert_serves(served, model)

    settings = tmp_path / "adapter" / "adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"target_modules": ["q_proj"]}))
    with pytest.raises(InputError, match=r"only one of them has .*down_proj"):
        await served.run.publish_weights(tmp_path / "adapter", step=2)


async def test_a_mixture_of_experts_is_written_as_it_is_kept_on_disk(toy_rig, tiny_model, tmp_path):
    import shutil

    from transformers import AutoModelForCausalLM, MixtralConfig

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = MixtralConfig(vocab_size=48, num_hidden_layers=1, num_local_experts=2, initializer_range=0.2, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(shutil.copytree(tiny_model, tmp_path / "experts"))
    rig = await toy_rig(engine={"model": str(tmp_path / "experts"), "max_length": 128})
    model = AutoModelForCausalLM.from_config(config).eval()
    await rig.run.publish_weights(model, step=1)
    await assert_serves(rig, model)


async def test_a_broken_or_mismatched_checkpoint_is_refused_before_it_is_announced(served, other, tiny_model, tmp_path):
    from transformers import AutoModelForCausalLM

    good, norm = other.state_dict(), "model.norm.weight"
    other.save_pretrained(tmp_path / "cut")
    (file,) = (tmp_path / "cut").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-100])
    other.save_pretrained(tmp_path / "partial", max_shard_size="100KB")
    max((tmp_path / "partial").glob("*.safetensors")).unlink()
    for weights, message in [
        ({name: tensor for name, tensor in good.items() if name != norm}, r"1 missing \(model.norm.weight\)"),
        (good | {"value_head.weight": good[norm]}, "1 not in the model"),
        (good | {norm: good[norm][:3]}, r"model.norm.weight is \[3\], not \[64\]"),
        (good | {norm: good[norm] / 0}, "NaN or infinity"),
        (good | {"lm_head.weight": good["lm_head.weight"] * 2}, "ties the two"),
        (tmp_path / "cut", "is damaged"),
        (tmp_path / "partial", "missing"),
        (tmp_path, "no .safetensors file"),
        (None, "only the `sim` engine"),
    ]:
        with pytest.raises(InputError, match=message):
            await served.run.publish_weights(weights, step=1)
    assert (await served.store.ledger()).version == 0
    await assert_serves(served, AutoModelForCausalLM.from_pretrained(tiny_model))


async def test_an_update_in_flight_records_where_each_version_began(served, other):
    task = rs.Task(prompt="hello", reference="", sampling={"max_tokens": 450})
    batch = await served.run.submit([task])
    while (await batch.status()).pending:
        await served.run.publish_weights(other, step=1, in_flight=True)
    (experience,) = (await served.delivered())[0].experiences
    assert len(set(experience.versions)) > 1
    assert (np.diff(experience.versions) >= 0).all() and experience.versions[0] >= 0


async def test_a_payload_says_which_distribution_its_logprobs_are_of(served, tiny_model):
    import torch
    from transformers import AutoModelForCausalLM, TopPLogitsWarper

    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    for experience in await sample(served, top_p=0.8, temperature=0.6):
        assert (experience.sampling.top_p, experience.sampling.temperature) == (0.8, 0.6)
        tokens, start = torch.tensor(experience.tokens).long(), experience.prompt_length
        logits = model(tokens[None]).logits[0, start - 1 : -1].detach() / 0.6
        expected = TopPLogitsWarper(0.8)(None, logits).log_softmax(-1).gather(-1, tokens[start:, None])[:, 0]
        np.testing.assert_allclose(experience.logprobs, expected, atol=1e-3)


async def test_samples_of_one_prompt_differ_across_engines(toy_rig):
    rig = await toy_rig(engine={"count": 2}, sampling={"max_tokens": 12})
    await eventually(lambda: [len(r.target.report()["engines"]["policy"]) for r in rig.live("runner")] == [2])
    await rig.roll([rs.Task(prompt="hello", reference="", n=4) for _ in range(8)])
    replies = [e.response_ids.tobytes() for group in await rig.delivered() for e in group.experiences]
    assert all(engine.target.report()["served"] for engine in rig.live("engine"))
    assert len(set(replies)) == 32


@pytest.mark.parametrize("packed", [False, True])
async def test_from_a_data_loader_the_trainers_probability_ratio_is_one(toy_rig, tiny_model, packed):
    from torch.utils.data import DataLoader
    from transformers import AutoModelForCausalLM

    def train():
        model, tokens = AutoModelForCausalLM.from_pretrained(tiny_model), 0
        with rs.connect(path) as run:
            (step,) = DataLoader(run.reader().dataset(), batch_size=None)
            step.ack()
        for batch in (part.to_torch() for part in step.micro_batches(128, packed=packed)):
            given = "position_ids" if packed else "attention_mask"
            logits = model(batch["input_ids"], use_cache=False, **{given: batch[given]}).logits[:, :-1].detach() / 0.6
            logprobs = logits.log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])[..., 0]
            ratios = (logprobs - batch["logprobs"][:, 1:]).exp()[batch["action_mask"][:, 1:]]
            np.testing.assert_allclose(ratios, 1, atol=1e-3)
            tokens += len(ratios)
        assert tokens == step.total_tokens == 32

    rig = await toy_rig(training={}, sampling={"temperature": 0.6})
    path = rig.path
    await rig.run.submit([rs.Task(prompt="ab" * size, reference="", n=2) for size in (1, 5, 9, 20)])
    await rig.run.end_of_data()
    await asyncio.to_thread(train)


async def test_distributed_wrappers_and_their_state_dicts_are_unwrapped(
    served, other, tiny_model, tmp_path, monkeypatch
):
    import copy

    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/rendezvous", rank=0, world_size=1)
    try:
        mesh, adapted = dist.init_device_mesh("cpu", (1,)), with_adapter(tiny_model)
        for model, wrap in [
            (other, DistributedDataParallel),
            (adapted, lambda model: fully_shard(model, mesh=mesh)),
            (other, lambda model: fully_shard(model, mesh=mesh).state_dict()),
        ]:
            await served.run.publish_weights(wrap(copy.deepcopy(model)), step=1)
            await assert_serves(served, model)
    finally:
        dist.destroy_process_group()
