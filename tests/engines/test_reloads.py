"""Reloads of checkpoints that are unlike a plain Llama's, refusals, and the order of vLLM's sleeping and waking."""

import asyncio
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from rollstream.engines.vllm.weights import sleep_level
from rollstream.engines.vllm.worker import reload_obstacle
from rollstream.errors import InputError
from tests.support.conformance import ask, ids
from tests.support.started import EVERY_CASE, started
from tests.support.vllm_server import KEY, vllm_serve

# vLLM cannot import these without torchvision, which its CPU environment lacks.
VLMS = ("gemma3_vlm", "qwen2_5_vl", "qwen3_5")


def on(kind, *usual, further=()):
    mark = pytest.mark.slow if kind == "transformers" else pytest.mark.vllm
    return [pytest.param(kind, name, marks=mark) for name in (*usual, *(further if EVERY_CASE else ()))]


def model_and_update(folder, architecture):
    """Return a model's folder, and that of other weights as the loader passes them on, with a model for each."""
    from safetensors.torch import load_file, save_file

    from tests.support.tiny import load_tiny_model, save_tiny_model

    first = save_tiny_model(folder / "first", architecture=architecture.replace("other_head", "head"))
    if architecture == "tied_with_other_head":
        tensors = load_file(first / "model.safetensors")
        save_file(tensors | {"lm_head.weight": -tensors["lm_head.weight"]}, first / "model.safetensors")
    second = save_tiny_model(folder / "second", 1, architecture="tied" if "tied" in architecture else architecture)
    models = [load_tiny_model(first), load_tiny_model(second)]
    for path in second.glob("*.json"):
        path.unlink()
    return first, second, models


async def assert_serves(engine, model, version):
    from tests.support.tiny import forward_logprobs

    requests = [ask(ids(5 + 7 * n, n), n, tokens=4 + n) for n in range(3)]
    for request, reply in zip(requests, await asyncio.gather(*map(engine.generate, requests)), strict=True):
        assert reply.spans == [(0, len(reply), version)]
        expected = forward_logprobs(model, [*request.prompt, *reply.ids], len(request.prompt))
        np.testing.assert_allclose(reply.logprobs, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("kind", "architecture"),
    [
        *on("transformers", "moe", "fused_moe", "tied_with_head", "tied_with_other_head", *VLMS),
        *on("vllm", "tied_with_other_head", further=("moe", "fused_moe")),
    ],
)
async def test_an_engine_serves_the_model_then_other_weights_and_then_the_first_again(kind, architecture, tmp_path):
    first, second, models = model_and_update(tmp_path, architecture)
    async with started(first, kind) as engine:
        await assert_serves(engine, models[0], 0)
        await engine.load(second, 1)
        await assert_serves(engine, models[1], 1)
        await engine.load(first, 2)
        await assert_serves(engine, models[0], 2)


@pytest.mark.vllm
@pytest.mark.skipif(not EVERY_CASE, reason="set ROLLSTREAM_TEST_ALL=1")
async def test_a_server_with_our_extension_reloads_a_mixture_of_experts(tmp_path, monkeypatch):
    first, second, models = model_and_update(tmp_path, "moe")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with vllm_serve(first, tmp_path / "log") as url:
        async with started(first, "openai", url=url) as engine:
            await engine.load(second, 1)
            await assert_serves(engine, models[1], 1)


@pytest.mark.vllm
async def test_a_colocated_vllm_discards_its_weights_to_sleep_and_wakes_with_the_right_ones(tmp_path):
    first, second, models = model_and_update(tmp_path, "tied_with_head")
    async with started(first, "vllm", colocate=True) as engine:
        llm, calls = engine._llm, []
        sleep, wake_up, rpc = llm.sleep, llm.wake_up, llm.collective_rpc

        async def discard(level):
            # The CPU build keeps its memory, so this loses the weights as a GPU would.
            await sleep(level=level)
            calls.append(f"sleep {level}")
            await rpc("reset_weights")

        llm.sleep = discard
        llm.wake_up = lambda tags: (calls.append(f"wake {tags[0]}"), wake_up(tags=tags))[1]
        llm.collective_rpc = lambda name, **given: (calls.append(name), rpc(name, **given))[1]

        await engine.sleep()
        await engine.wake()
        assert calls == ["sleep 2", "wake weights", "reload_initial", "wake kv_cache"]
        await assert_serves(engine, models[0], 0)

        calls.clear()
        await engine.sleep()
        await engine.wake_and_load(second, 1)
        assert calls == ["sleep 2", "check_published", "wake weights", "reload_published", "wake kv_cache"]
        await assert_serves(engine, models[1], 1)

        shutil.rmtree(first)
        await engine.sleep()
        with pytest.raises(InputError, match="no safetensors"):
            await engine.wake_and_load(first, 2)
        await engine.sleep()
        await engine.wake()
        await assert_serves(engine, models[1], 1)


def vllm_settings(lora=None, draft=None, quantization=None, load_format="auto"):
    return SimpleNamespace(
        lora_config=lora,
        speculative_config=draft,
        model_config=SimpleNamespace(quantization=quantization),
        load_config=SimpleNamespace(load_format=load_format),
        parallel_config=SimpleNamespace(enable_eplb=False),
    )


def test_vllm_keeps_its_weights_asleep_if_a_reload_would_not_restore_them():
    assert (sleep_level(vllm_settings(), True), sleep_level(vllm_settings(), False)) == (2, 1)
    for given in ({"lora": 1}, {"draft": 1}, {"quantization": "fp8"}, {"load_format": "sharded_state"}):
        assert sleep_level(vllm_settings(**given), True) == 1


def test_a_vllm_that_cannot_reload_names_the_setting():
    assert reload_obstacle(None, "auto", False) is None
    assert "16-bit checkpoint" in reload_obstacle("fp8", "auto", False)
    assert "load_format 'tensorizer'" in reload_obstacle(None, "tensorizer", False)
    assert "enable_eplb" in reload_obstacle(None, "auto", True)
