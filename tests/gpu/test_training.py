"""What only a GPU can show, on in-process actors, so that no Ray is needed.

All but the last also run on the CPU in another target. That keeps its code working, and proves nothing about a GPU.
"""

import asyncio
import json
import os
import subprocess
import sys
from copy import deepcopy
from importlib.util import find_spec
from statistics import mean
from unittest import mock

import pytest

from rollstream.util.gpus import free_gpu_cache, gpus_in_use, visible_gpus
from tests.support.toy import EXAMPLES, toy_tasks

DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.system)]
ENGINES = [
    pytest.param("transformers", "cuda", marks=pytest.mark.gpu),
    pytest.param("vllm", "cuda", marks=[pytest.mark.gpu, pytest.mark.timeout(1800)]),
    pytest.param("transformers", "cpu", marks=pytest.mark.system),
    pytest.param("vllm", "cpu", marks=pytest.mark.vllm),
]
ROUNDING = 0.05
"""The most by which bf16 may move these models' logprobs, on average."""


@pytest.fixture(autouse=True)
def torch(device):
    import torch

    assert device == "cpu" or torch.cuda.is_available(), "torch finds no GPU: docs/gpus.md names the driver"
    with mock.patch.dict(os.environ):  # vLLM sets variables that other tests' processes should not inherit.
        yield torch


def engine_settings(kind, device, dtype):
    return {"kind": kind, "colocate": True, "args": {"dtype": dtype} | ({} if kind == "vllm" else {"device": device})}


def save_model(folder, device):
    """Save a bf16 model, and return it in float32. For a GPU it has 240 MiB, which stands out in the card's total."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from tests.support.tiny import save_tiny_model

    width, layers = (1024, 8) if device == "cuda" else (128, 2)
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    heads = {"head_dim": 64, "num_attention_heads": width // 64, "num_key_value_heads": width // 128}
    config = AutoConfig.from_pretrained(save_tiny_model(folder), initializer_range=width**-0.5, **shape, **heads)
    model = AutoModelForCausalLM.from_config(config).to(torch.bfloat16)
    model.save_pretrained(folder)
    return model.float()


def action_logprobs(model, batch):
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1]
    return logits.log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])[..., 0][batch["action_mask"][:, 1:]]


@pytest.mark.parametrize(("kind", "device"), ENGINES)
async def test_a_colocated_bf16_engine_frees_its_memory_and_follows_the_trainer(toy_rig, tmp_path, torch, kind, device):
    def free_bytes():
        if device == "cpu":  # Sleep frees nothing there, so the engine's word stands in.
            return weight_bytes * rig.live("engine")[0].target.report()["asleep"]
        free_gpu_cache()  # Otherwise the trainer's cache, freed meanwhile, could pass for the engine's memory.
        return torch.cuda.mem_get_info()[0]

    if device == "cuda" and not find_spec(kind):
        pytest.skip(f"{kind} is not installed")
    model = save_model(tmp_path / "model", device)
    weight_bytes = 2 * model.num_parameters()
    engine = engine_settings(kind, device, "bfloat16") | {"model": str(tmp_path / "model")}
    training = {"groups_per_step": 2, "max_staleness": 0}
    rig = await toy_rig(engine=engine, sampling={"max_tokens": 16}, training=training, limit=1500)
    model.to(device)
    steps, previous = rig.run.reader().steps(timeout=600), None
    for _ in range(3):
        awake = free_bytes()
        await rig.run.submit(toy_tasks(2))
        step = await anext(steps)
        if previous:  # In the first step CUDA also loads kernels, which take memory for good.
            assert free_bytes() - awake > 0.5 * weight_bytes

        batch = step.to_torch(device=device)
        sampled, logprobs = batch["logprobs"][batch["action_mask"]], action_logprobs(model, batch)
        assert (logprobs - sampled).abs().mean() < ROUNDING
        if previous:
            with torch.no_grad():
                assert (action_logprobs(previous, batch) - sampled).abs().mean() > 3 * ROUNDING

        previous = deepcopy(model)
        logprobs.mean().backward()
        with torch.no_grad():
            # A step of a fixed length moves the logprobs about as far in a model of any size.
            norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
            for parameter in model.parameters():
                parameter.add_(parameter.grad / norm, alpha=0.3)
                parameter.copy_(parameter.bfloat16())
        model.zero_grad()
        await rig.run.publish_weights(model, step=step.number)
        await step.ack()


@pytest.mark.parametrize("device", DEVICES)
async def test_the_example_trainer_learns_beside_a_colocated_engine(toy_rig, device):
    engine = engine_settings("transformers", device, "float32")
    rig = await toy_rig(engine=engine, training={"groups_per_step": 4, "max_staleness": 0})
    await rig.run.submit(toy_tasks(160))
    await rig.run.end_of_data()
    command = [sys.executable, EXAMPLES / "train.py", rig.path, "--lr=3e-3", "--save-every=100"]
    environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    output = await asyncio.to_thread(subprocess.check_output, command, env=environment, timeout=500)
    reports = [json.loads(line) for line in output.splitlines()]
    assert reports[0]["reward"] < 0.35 and mean(report["reward"] for report in reports[-5:]) > 0.8
    assert not any(report["mismatch/warning"] for report in reports)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_torch_and_nvidia_smi_name_the_same_card_and_its_cache_is_freed(torch, device):
    kept = torch.ones(1, device=device)
    assert gpus_in_use() == {visible_gpus()[0].uuid}
    torch.empty(1 << 30, dtype=torch.uint8, device=kept.device)
    cached = torch.cuda.memory_reserved()
    free_gpu_cache()
    assert cached - torch.cuda.memory_reserved() >= 1 << 30
