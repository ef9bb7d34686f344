"""The GPUs of this machine and of this process. Nothing here imports torch or initialises CUDA.

A GPU is identified by its UUID, since a container or CUDA_VISIBLE_DEVICES gives one card different numbers.
"""

import gc
import os
import subprocess
import sys
from typing import NamedTuple

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
DEVICE_ORDER = "CUDA_DEVICE_ORDER"
BUS_ORDER = "PCI_BUS_ID"
"""The value of `DEVICE_ORDER` with which CUDA numbers the GPUs as nvidia-smi does."""


class Gpu(NamedTuple):
    """A GPU as nvidia-smi lists it."""

    number: int
    uuid: str
    model: str


def installed_gpus() -> list[Gpu]:
    """List this machine's NVIDIA GPUs, or none if nvidia-smi is missing or fails. It may block for seconds."""
    command = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = (line.split(", ", 2) for line in listing.splitlines())
    return [Gpu(int(row[0]), row[1], row[2]) for row in rows if len(row) == 3 and row[0].isdecimal()]


def visible_gpus() -> list[Gpu] | None:
    """List the GPUs that this process may use, in CUDA's order, or return None if they cannot be identified.

    That is so for MIG instances, and for numbers on a machine with unlike GPUs, where CUDA puts the fastest first.
    """
    if (setting := os.environ.get(VISIBLE_DEVICES)) == "":
        return []
    installed = installed_gpus()
    is_numbered_alike = len({gpu.model for gpu in installed}) < 2 or os.environ.get(DEVICE_ORDER) == BUS_ORDER
    if setting is None:
        return installed if is_numbered_alike else None
    visible = []
    for entry in map(str.strip, setting.split(",")):
        if entry.startswith("MIG-") or (entry.isdecimal() and not is_numbered_alike):
            return None
        is_uuid = entry.startswith("GPU-")
        found = [gpu for gpu in installed if (gpu.uuid.startswith(entry) if is_uuid else entry == str(gpu.number))]
        if len(found) != 1:
            break  # CUDA ignores an entry that names no one GPU, and all the entries after it.
        visible += found
    return visible


def gpus_in_use() -> set[str]:
    """Return the UUIDs of the GPUs on which torch holds memory in this process."""
    return {f"GPU-{sys.modules['torch'].cuda.get_device_properties(device).uuid}" for device in _devices_in_use()}


def free_gpu_cache() -> None:
    """Give the GPU memory that torch has cached back to the driver, so that another process can use it."""
    if devices := _devices_in_use():
        gc.collect()  # Tensors in reference cycles, such as those of an autograd graph, still hold their memory.
        cuda = sys.modules["torch"].cuda
        # On a thread other than the trainer's, the current device is 0, where this rank must not create a context.
        with cuda.device(devices[0]):
            cuda.empty_cache()


def _devices_in_use() -> list[int]:
    # Another thread may be in the middle of importing torch.
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if not cuda or not cuda.is_initialized():
        return []
    return [device for device in range(cuda.device_count()) if cuda.memory_reserved(device)]
