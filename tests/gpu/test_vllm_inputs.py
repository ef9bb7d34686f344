"""Images and expert routes on vLLM's GPU model runner. These tests have never run on a GPU."""

import asyncio
from importlib.util import find_spec

import numpy as np
import pytest

from rollstream.wire.experience import ROUTED_EXPERTS
from tests.support.conformance import ask, asking, ids
from tests.support.started import started
from tests.support.vision import VisionReference, noise

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not find_spec("vllm"), reason="vllm is not installed"),
]

ARGS = {"dtype": "float16", "enforce_eager": True, "gpu_memory_utilization": 0.3}
ROUNDING = 0.02
"""The most by which float16 may move these models' logprobs, on average."""


def vision_reference(folder, family, seed):
    """Return a tiny model's reference. A Qwen's processor is saved with no part for videos, which vLLM insists on."""
    import transformers as hf

    if video := {"qwen2_5_vl": hf.Qwen2VLVideoProcessor, "qwen3_vl": hf.Qwen3VLVideoProcessor}.get(family):
        video(patch_size=4).save_pretrained(folder)
    return VisionReference(folder, family, seed)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_vl"])
async def test_replies_to_images_have_the_logprobs_of_a_forward_pass_also_after_an_update(family, tmp_path):
    references = [vision_reference(tmp_path / str(seed), family, seed) for seed in (0, 1)]
    first, second, text = noise(0, 48, 16), noise(1, 48, 16), "a prompt that is long enough for a prefix cache. " * 3
    cases = [(f"@{text}", first), (f"@{text}", second), (text,), ("@ or @?", first, second)]
    args = ARGS | {"limit_mm_per_prompt": {"image": 2, "video": 0}}
    async with started(references[0].folder, "vllm", max_length=512, args=args) as engine:
        for version, reference in enumerate(references):
            if version:
                await engine.load(reference.folder, version)
            requests = [reference.ask(*case) for case in cases]
            for _ in range(2):
                replies = await asyncio.gather(*map(engine.generate, requests))
                assert max(reference.gaps(*pair).mean() for pair in zip(requests, replies, strict=True)) < ROUNDING
            assert reference.gaps(requests[0], replies[1]).mean() > 2 * ROUNDING


async def test_routes_are_those_of_a_forward_pass_from_the_prefix_cache_and_after_an_update(tmp_path):
    import torch

    from tests.support.experts import TOP_K, experts_run, save_tiny_moe
    from tests.support.tiny import load_tiny_model

    sizes = {"mlp_only_layers": [1], "moe_intermediate_size": 128}
    folders = [save_tiny_moe(tmp_path / str(seed), seed=seed, **sizes) for seed in (0, 1)]
    async with started(folders[0], "vllm", routed_experts=True, args=ARGS) as engine:
        for version, folder in enumerate(folders):
            if version:
                await engine.load(folder, version)
            model = load_tiny_model(folder)
            for start in (0, 0, 70):
                reply = await engine.generate(request := asking(ask(ids(100), tokens=20), input_start=start))
                routes = reply.input_arrays[ROUTED_EXPERTS]
                assert (routes.shape, routes.dtype) == ((119 - start, 2, TOP_K), np.uint8)
                _, expected = experts_run(model, torch.tensor([[*request.prompt.tolist(), *reply.ids.tolist()]]))
                # Rounding changes a few routes. Rows that are off by one would agree on about 1 in 28.
                assert (np.sort(routes) == expected[0, start:-1].numpy()).all(-1).mean() > 0.9
