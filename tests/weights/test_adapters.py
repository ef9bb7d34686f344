"""An adapter is sent in one form that gives the trainer's own logprobs, or it is refused."""

import numpy as np
import pytest

from rollstream.config.engine import EngineConfig
from rollstream.errors import InputError
from rollstream.weights.architecture import Architecture
from rollstream.weights.layout import model_layout
from rollstream.weights.sources.adapter import write_adapter
from rollstream.weights.sources.source import open_source

pytestmark = pytest.mark.slow

TOKENS = range(3, 20)


@pytest.fixture
def send(tiny_model, tmp_path_factory):
    def write(weights, model=tiny_model):
        layout, folder = model_layout(EngineConfig(model=str(model)), "float32"), tmp_path_factory.mktemp("sent")
        write_adapter(open_source(weights), layout, Architecture(str(model), {}), folder)
        return folder

    return write


@pytest.fixture
def adapted(tiny_model):
    from tests.support.tiny import load_tiny_model, perturb, with_lora

    return lambda model=tiny_model, **settings: perturb(with_lora(load_tiny_model(model), **settings), seed=1)


def assert_same_policy(sent, base, model):
    from peft import PeftModel

    from tests.support.tiny import forward_logprobs, load_tiny_model

    expected, plain = forward_logprobs(model, TOKENS, 1), load_tiny_model(base)
    assert np.abs(forward_logprobs(plain, TOKENS, 1) - expected).max() > 0.1
    np.testing.assert_allclose(forward_logprobs(PeftModel.from_pretrained(plain, sent), TOKENS, 1), expected, atol=1e-4)


def test_scalings_ranks_and_several_adapters_are_folded_into_one(send, adapted, tiny_model, tmp_path):
    from peft import LoraConfig

    model = adapted(use_rslora=True, rank_pattern={"q_proj": 2}, alpha_pattern={"v_proj": 32})
    model.save_pretrained(tmp_path / "saved")
    for weights in (model, tmp_path / "saved"):
        assert_same_policy(send(weights), tiny_model, model)
    model.add_adapter("second", LoraConfig(r=3, target_modules=["q_proj", "k_proj"], init_lora_weights=False))
    model.add_adapter("inactive", LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False))
    model.base_model.set_adapter(["default", "second"])
    assert_same_policy(send(model), tiny_model, model)


def test_an_adapter_of_a_vlm_has_the_names_of_its_checkpoint(send, adapted, tmp_path):
    from safetensors.numpy import load_file

    from tests.support.tiny import save_tiny_model

    base = save_tiny_model(tmp_path / "vlm", architecture="gemma3_vlm")
    (model := adapted(base)).save_pretrained(tmp_path / "saved")
    for weights in (model, tmp_path / "saved"):
        names = load_file(send(weights, base) / "adapter_model.safetensors")
        matrices = {name.removeprefix("base_model.model.").replace(".lora_A", "") for name in names if "_A" in name}
        assert len(matrices) == 10 and matrices <= load_file(base / "model.safetensors").keys()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "not plain LoRA"),
        ({"targets": ["q_proj", "embed_tokens"]}, "embed_tokens is not plain LoRA"),
        ({"targets": ["q_proj", "lm_head"]}, "lm_head is not plain LoRA"),
        ({"modules_to_save": ["norm"]}, "norm is trained whole"),
        ({"trainable_token_indices": [3]}, "embed_tokens"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa' changes the base model"),
    ],
)
def test_an_adapter_that_is_more_than_lora_is_refused_live_or_saved(send, adapted, tmp_path, settings, cause):
    (model := adapted(**settings)).save_pretrained(tmp_path)
    for weights in (model, tmp_path):
        with pytest.raises(InputError, match=f"{cause}.*`full` or `delta`"):
            send(weights)


def test_weights_that_the_engines_would_serve_otherwise_are_refused(send, adapted, tiny_model, tmp_path):
    from tests.support.tiny import load_tiny_model, save_tiny_model, with_lora

    unfrozen, merged, broken = adapted(), adapted(), adapted()
    unfrozen.get_input_embeddings().requires_grad_()
    unfrozen.save_pretrained(tmp_path / "with embeddings", save_embedding_layers=True)
    merged.merge_adapter()
    next(tensor for tensor in broken.parameters() if tensor.requires_grad).data[0, 0] = np.nan
    for weights, cause in [
        (unfrozen, "embed_tokens.weight is trained"),
        (tmp_path / "with embeddings", "lm_head.weight is trained"),
        (with_lora(adapted(targets=["q_proj"]).merge_and_unload()), "base model is not the engines' .*q_proj"),
        (adapted(save_tiny_model(tmp_path, seed=1)), "base model is not the engines'"),
        (broken, "NaN"),
        (merged, "active and not merged"),
        (load_tiny_model(tiny_model), "publish a peft model"),
        (adapted().state_dict(), "publish a peft model"),
        (tiny_model, "publish a peft model"),
    ]:
        with pytest.raises(InputError, match=cause):
            send(weights)
    assert send(adapted().bfloat16()).is_dir()  # The same base model in another dtype is no other model.


def test_a_folder_with_further_adapters_says_which_is_published(send, adapted, tmp_path, caplog):
    model = adapted()
    for name in ("ref", "second"):
        model.add_adapter(name, model.peft_config["default"])
    model.save_pretrained(tmp_path)
    send(tmp_path)
    assert "and not the one in its folder 'second'" in caplog.text


@pytest.mark.filterwarnings("ignore::UserWarning")
async def test_an_adapter_that_no_merge_can_serve_is_refused(toy_rig, adapted, tiny_model, tmp_path):
    import peft

    from tests.support.tiny import load_tiny_model
    from tests.weights.test_sources import assert_serves

    rig, prompt = await toy_rig(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for name, model, cause in [
        ("in", adapted(targets=["embed_tokens"]), "embed_tokens shares its matrix"),
        ("out", adapted(targets=["lm_head"]), "lm_head shares its matrix"),
        ("prompt", peft.get_peft_model(load_tiny_model(tiny_model), prompt), "a learned prompt"),
    ]:
        model.save_pretrained(tmp_path / name)
        with pytest.raises(InputError, match=cause):
            await rig.run.publish_weights(tmp_path / name, step=1)

    (model := adapted(trainable_token_indices=[3, 7])).save_pretrained(tmp_path / "tokens")
    with pytest.raises(InputError, match="has trainable tokens: save the adapter"):
        await rig.run.publish_weights(model, step=1)
    await rig.run.publish_weights(tmp_path / "tokens", step=1)
    await assert_serves(rig, model)


async def test_merging_into_16_bits_warns_once_of_what_it_rounds_away(toy_rig, adapted, caplog):
    rig = await toy_rig(engine={"args": {"dtype": "bfloat16"}})
    for step in (1, 2):
        await rig.run.publish_weights(adapted(), step=step)
    assert caplog.text.count("`training.weights: adapter` serves them") == 1
