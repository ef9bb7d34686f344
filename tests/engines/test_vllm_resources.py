"""The share of a GPU, the batch limits and the environment that vLLM is started with."""

import os
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest

from rollstream.config.engine import EngineConfig
from rollstream.engines.vllm.resources import engine_config
from rollstream.engines.vllm.setup import engine_arguments, prepare_environment


@pytest.mark.parametrize(
    ("settings", "on_cpu", "share"),
    [
        ({}, False, 0.9),
        ({"gpus": 4}, False, 0.9),
        ({"gpus": 0.5}, False, 0.45),
        ({"colocate": True}, False, 0.5),
        ({"colocate": True, "gpus": 0.5}, False, 0.25),
        ({"colocate": True, "gpus": 0.5, "args": {"gpu_memory_utilization": 0.7}}, False, 0.7),
        ({"colocate": True}, True, None),
    ],
)
def test_the_share_of_a_gpu(settings, on_cpu, share):
    config = EngineConfig(model="m", **settings)
    assert engine_arguments(config, on_cpu, config.args).get("gpu_memory_utilization") == share


@pytest.mark.parametrize("users", [{}, {"OMP_NUM_THREADS": "1", "VLLM_ENGINE_READY_TIMEOUT_S": "5"}])
def test_the_environment_on_a_gpu_undoes_rays_and_keeps_the_users(monkeypatch, users):
    monkeypatch.setattr(psutil.Process, "environ", lambda _: users)
    monkeypatch.setattr(os, "environ", {"PATH": "/nowhere", "OMP_NUM_THREADS": "1"} | users)
    prepare_environment(EngineConfig(model="m", start_timeout=900), False)
    assert os.environ.get("OMP_NUM_THREADS") == users.get("OMP_NUM_THREADS")
    assert os.environ["VLLM_ENGINE_READY_TIMEOUT_S"] == users.get("VLLM_ENGINE_READY_TIMEOUT_S", "900")
    assert os.environ["PATH"] == f"/nowhere:{Path(sys.executable).parent}"


@pytest.mark.vllm
def test_vllm_gets_its_tuned_batch_limits_unless_the_user_gives_others(tiny_model):
    def limits(**args):
        config = EngineConfig(model=str(tiny_model), args=args)
        with mock.patch.dict(os.environ):
            prepare_environment(config, True)
            arguments = engine_arguments(config, True, args)
            del arguments["structured_outputs_config"]
            scheduler = engine_config(arguments).scheduler_config
        return scheduler.max_num_seqs, scheduler.max_num_batched_tokens

    assert limits() == (256, 4096)  # These are the CPU's. With no usage context, they are 128 and 2,048 on any device.
    assert limits(max_num_seqs=16)[0] == 16
