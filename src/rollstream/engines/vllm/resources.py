"""How much of a GPU and of its machine vLLM takes, unless the user says otherwise."""

import math
import os
import sys
from pathlib import Path
from typing import Any

import psutil

from rollstream.config.engine import EngineConfig

_OWN_GPU = 0.9
"""The share of a GPU for an engine that has it to itself. The rest is for the tensors of a weight update, which vLLM
does not measure: left alone, 0.35 fills the card."""
_COLOCATED = 0.5
"""The share for a colocated engine. The rest is for what the trainer keeps there between its steps."""


def gpu_arguments(config: EngineConfig) -> dict[str, Any]:
    """Return our defaults for `AsyncEngineArgs` on a GPU."""
    fraction = min(config.gpus or 1, 1)
    return {"gpu_memory_utilization": round(fraction * (_COLOCATED if config.colocate else _OWN_GPU), 4)}


def prepare_gpu_environment(config: EngineConfig) -> None:
    """Set the variables that vLLM needs to start well on a GPU inside an actor. Call this before vLLM is imported."""
    # vLLM gives up on its own core after 600 s, which a large model can take to download and compile.
    os.environ.setdefault("VLLM_ENGINE_READY_TIMEOUT_S", str(math.ceil(config.start_timeout)))
    # Ray sets this to 1 in an actor. vLLM would take that for the user's wish, and load the weights on one thread.
    if "OMP_NUM_THREADS" not in psutil.Process().environ():
        os.environ.pop("OMP_NUM_THREADS", None)
    # Kernels are built with `ninja`, which is installed beside a Python whose environment may not be activated.
    scripts, path = str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)
    if scripts not in path.split(os.pathsep):
        os.environ["PATH"] = path + os.pathsep + scripts


def engine_config(arguments: dict[str, Any]) -> Any:
    """Return vLLM's config for these arguments, with the batch limits that it has tuned for throughput on this device.

    With no usage context it runs 128 sequences on any GPU.
    """
    from vllm import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    return AsyncEngineArgs(**arguments).create_engine_config(UsageContext.LLM_CLASS)
