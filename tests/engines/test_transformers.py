"""The transformers engine on models whose cache or checkpoint is unlike Llama's, and on bad input."""

import asyncio
import shutil

import numpy as np
import pytest

from rollstream.engines.protocol import Request
from rollstream.errors import InputError, RollstreamError
from rollstream.wire import Sampling
from tests.support.started import started

pytestmark = pytest.mark.slow

SMALL = {"vocab_size": 48, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA_LIKE = SMALL | {"intermediate_size": 64, "num_key_value_heads": 1, "max_position_embeddings": 512}
ARCHITECTURES = {
    "gpt2": SMALL,  # learned positions
    "gemma3_text": LLAMA_LIKE
    | {"head_dim": 16, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    # Tied and with biases, and large enough for packed copies of its matrices.
    "qwen2": LLAMA_LIKE | {"hidden_size": 256, "vocab_size": 256, "tie_word_embeddings": True},
    "mixtral": LLAMA_LIKE | {"num_local_experts": 3},  # experts, which are fused in memory and apart on disk
    "lfm2": LLAMA_LIKE | {"layer_types": ["conv", "full_attention"]},  # state other than keys and values
}
PROMPT = np.array([5, 6, 7], np.int32)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_other_architectures_stay_exact_in_a_changing_batch_and_through_a_swap(
    architecture, tiny_model, tmp_path
):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from tests.support.tiny import forward_logprobs

    ends = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "initializer_range": 0.1}
    torch.manual_seed(0)
    models = []
    for name in "ab":
        config = AutoConfig.for_model(architecture, **ARCHITECTURES[architecture], **ends)
        models.append(AutoModelForCausalLM.from_config(config).eval())
        models[-1].save_pretrained(shutil.copytree(tiny_model, tmp_path / name))
    (tmp_path / "b" / "config.json").unlink()
    prompts = [np.random.default_rng(n // 2).integers(3, 48, 2 + 7 * (n // 2), dtype=np.int32) for n in range(8)]
    requests = [Request(prompt, Sampling(4 + 5 * (n % 4), ignore_eos=True), n) for n, prompt in enumerate(prompts)]
    async with started(tmp_path / "a", args={"max_batch": 5}) as engine:
        running = [asyncio.create_task(engine.generate(request)) for request in requests]
        await running[1]
        await engine.load(tmp_path / "b", 1)
        replies = await asyncio.gather(*running)
    assert any(len(reply.spans) == 2 for reply in replies)
    for prompt, reply in zip(prompts, replies, strict=True):
        for start, end, version in reply.spans:
            expected = forward_logprobs(models[version], [*prompt, *reply.ids], len(prompt))
            np.testing.assert_allclose(reply.logprobs[start:end], expected[start:end], atol=1e-4)


async def test_samples_of_one_prompt_share_its_prefill_and_each_forward_pass(tiny_model):
    async with started(tiny_model) as engine:
        shapes = []
        engine._model.register_forward_pre_hook(
            lambda _, args, given: shapes.append(tuple(given["input_ids"].shape)), with_kwargs=True
        )
        await asyncio.gather(*(engine.generate(Request(PROMPT, Sampling(4, ignore_eos=True), n)) for n in range(6)))
    assert shapes == [(1, 3), (6, 1), (6, 1), (6, 1)]


async def test_weights_that_diverged_fail_requests_and_can_be_replaced(tiny_model, tmp_path):
    import torch
    from safetensors.torch import save_file

    async with started(tiny_model) as engine:
        save_file({"model.norm.weight": torch.full([64], torch.nan)}, tmp_path / "model.safetensors")
        await engine.load(tmp_path, 1)
        with pytest.raises(RollstreamError, match=r"version 1 .* not numbers"):
            await engine.generate(Request(PROMPT, Sampling(), 0))
        save_file({"model.norm.weight": torch.ones(1)}, tmp_path / "model.safetensors")
        with pytest.raises(InputError, match=r"model\.norm\.weight .* shape"):
            await engine.load(tmp_path, 2)
        await engine.load(tiny_model, 3)
        assert (await engine.generate(Request(PROMPT, Sampling(1), 0))).spans == [(0, 1, 3)]


async def test_a_quantised_model_refuses_weights(tiny_model):
    async with started(tiny_model) as engine:
        engine._model.hf_quantizer = object()  # transformers sets this, with packages that the tests do not have.
        with pytest.raises(InputError, match="16-bit checkpoint"):
            await engine.load(tiny_model, 1)


async def test_a_failed_forward_pass_fails_what_runs_and_marks_the_engine_dead(tiny_model):
    def out_of_memory(*_):
        raise MemoryError("no room for the batch")

    async with started(tiny_model) as engine:
        engine._model.register_forward_pre_hook(out_of_memory)
        with pytest.raises(RollstreamError, match="no room"):
            await engine.generate(Request(PROMPT, Sampling(), 0))
        with pytest.raises(RollstreamError, match="no room"):
            engine.check()


async def test_a_length_beyond_the_models_is_refused(tiny_model):
    with pytest.raises(InputError, match="takes 512 tokens"):
        async with started(tiny_model, max_length=513):
            pass
