"""Whatever a trainer holds, the folder that an engine gets is the checkpoint that those weights would be stored as."""

import json

import pytest

from rollstream.config.engine import EngineConfig
from rollstream.errors import InputError
from rollstream.weights.architecture import Architecture
from rollstream.weights.checkpoint import INDEX
from rollstream.weights.fetching import fetch
from rollstream.weights.layout import model_layout
from rollstream.weights.sources.full import write_full
from rollstream.weights.sources.source import open_source
from rollstream.weights.transports.registry import Transports
from rollstream.wire.journal import Published

pytestmark = pytest.mark.slow


def read(folder):
    from safetensors.torch import load_file

    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def rewrite(folder, change):
    from safetensors.torch import save_file

    save_file(change(read(folder)), folder / "model.safetensors", {"format": "pt"})


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name, tensor in expected.items() if not found[name].equal(tensor)] == []


@pytest.fixture
def checkpoints(tmp_path):
    """Return a function that saves an architecture twice: as the engines' model, and with other weights."""
    from tests.support.tiny import save_tiny_model

    return lambda architecture: [
        save_tiny_model(tmp_path / f"seed-{seed}", seed, architecture=architecture) for seed in (0, 1)
    ]


@pytest.fixture
def received(tmp_path):
    """Return a function that publishes weights for a model, and returns the tensors that its engine would load."""
    transports, names = Transports(tmp_path, "run", "id"), (f"step-{number}" for number in range(100))

    def publish(model, weights, dtype="float32", as_they_are=False, **args):
        config, name = EngineConfig(model=str(model), args=args), next(names)
        layout = model_layout(config, dtype)
        with transports.get("folder").sending(name) as folder:
            write_full(open_source(weights), None if as_they_are else layout, Architecture(config.model, {}), folder)
        publication = Published(position=0, time=0, version=1, step=1, name=name, transport="folder")
        with (fetched := fetch([publication], None, transports, config, layout)).files:
            tensors = read(fetched.folder)
            assert json.loads((fetched.folder / INDEX).read_text())["weight_map"].keys() == tensors.keys()
        return tensors

    return publish


@pytest.mark.parametrize("architecture", ["dense", "moe", "fused_moe", "gemma3_vlm", "qwen2_5_vl", "qwen3_5"])
def test_every_form_of_the_weights_arrives_in_the_checkpoints_own_layout(checkpoints, received, tmp_path, architecture):
    from tests.support.tiny import load_tiny_model

    served, trained = checkpoints(architecture)
    model = load_tiny_model(trained)
    model.save_pretrained(tmp_path / "as in memory", save_original_format=False)
    for weights in (model, model.state_dict(), trained, read(trained), tmp_path / "as in memory"):
        assert_same(received(served, weights), read(trained))


@pytest.mark.parametrize(
    ("architecture", "old", "new"),
    [("gemma3_vlm", "vision_tower.", "vision_tower.vision_model."), ("tied", "model.", "")],
)
def test_names_from_older_releases_of_transformers_are_kept(checkpoints, received, architecture, old, new):
    from tests.support.tiny import load_tiny_model

    served, trained = checkpoints(architecture)
    model = load_tiny_model(trained)
    for folder in (served, trained):
        rewrite(folder, lambda tensors: {name.replace(old, new, 1): tensor for name, tensor in tensors.items()})
    assert any(name.startswith(new) for name in read(trained))
    for weights in (model, model.state_dict(), trained):
        assert_same(received(served, weights), read(trained))
    # Release 0.1.0 published the model's own names, and a run may have such a version stored.
    assert_same(received(served, model.state_dict(), as_they_are=True), read(trained))


def test_experts_that_are_stored_transposed_are_sent_so(received, tmp_path):
    import transformers

    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "moe_intermediate_size": 24}
    text = {"vocab_size": 48, "num_hidden_layers": 1, "num_experts": 2, "num_experts_per_tok": 1} | sizes
    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "deepstack_visual_indexes": []}
    config = transformers.AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=tower)
    (model := transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder := tmp_path / "vlm")
    assert_same(received(folder, model), read(folder))
    rewrite(folder, lambda tensors: {n: t.mT.contiguous() if ".experts." in n else t for n, t in tensors.items()})
    assert_same(received(folder, model), read(folder))


def test_what_a_language_model_lacks_comes_from_the_engines_own_checkpoint(checkpoints, received, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    served, trained = checkpoints("qwen3_5")
    rewrite(served, lambda tensors: tensors | {"mtp.fc.weight": torch.ones(2, 2)})
    initial = {name: tensor for name, tensor in read(served).items() if name.startswith(("model.visual.", "mtp."))}
    model = AutoModelForCausalLM.from_pretrained(trained)
    assert len(initial) > 1 and not any("visual" in name for name in model.state_dict())
    model.save_pretrained(tmp_path / "text")
    for weights in (model, model.state_dict(), tmp_path / "text"):
        assert_same(received(served, weights), read(trained) | initial)

    part_of_the_tower = {name: tensor for name, tensor in read(trained).items() if "visual.merger" not in name}
    with pytest.raises(InputError, match=r"missing \(model.visual.merger"):
        received(served, part_of_the_tower)


def test_a_tied_output_layer_is_sent_once_though_the_checkpoint_has_it_twice(checkpoints, received):
    served, trained = checkpoints("tied_with_head")
    expected = {name: tensor for name, tensor in read(trained).items() if name != "lm_head.weight"}
    assert_same(received(served, trained), expected)


def test_matrices_are_narrowed_to_the_engines_dtype_unless_its_checkpoint_keeps_them_wide(checkpoints, received):
    import torch

    served, trained = checkpoints("moe")
    router, norm, head = "model.layers.0.mlp.gate.weight", "model.norm.weight", "lm_head.weight"
    rewrite(served, lambda tensors: {name: t if name == router else t.bfloat16() for name, t in tensors.items()})
    weights = read(trained)
    sent = received(served, weights, "bfloat16")
    assert [sent[name].dtype for name in (router, norm, head)] == [torch.float32, torch.float32, torch.bfloat16]
    assert sent[head].equal(weights[head].bfloat16())
    assert received(served, sent, "float32")[head].dtype == torch.bfloat16
    with pytest.raises(InputError, match=r"lm_head.weight holds NaN or infinity as torch.float16"):
        received(served, weights | {head: weights[head] * 1e9}, "float16")


def test_quantised_models_and_quantised_weights_are_refused(checkpoints, received):
    import torch

    served, trained = checkpoints("dense")
    weights, settings = read(trained), json.loads((trained / "config.json").read_text())
    (trained / "config.json").write_text(json.dumps(settings | {"quantization_config": {"quant_method": "fp8"}}))
    in_8_bits = weights | {"lm_head.weight": weights["lm_head.weight"].to(torch.float8_e4m3fn)}
    for model, given, args in [
        (trained, weights, {}),
        (served, weights, {"quantization": "fp8"}),
        (served, trained, {}),
        (served, in_8_bits, {}),
        (served, weights | {"lm_head.weight": weights["lm_head.weight"].long()}, {}),
    ]:
        with pytest.raises(InputError, match=r"quantised.*a 16-bit checkpoint"):
            received(model, given, **args)


@pytest.mark.model
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_pretrained_model_arrives_as_its_own_checkpoint(received, name):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name)
    assert_same(received(name, model), load_file(hf_hub_download(name, "model.safetensors")))
