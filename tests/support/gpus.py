"""Simulated GPUs: an `nvidia-smi` that lists some, and a `torch` that holds memory on them."""

import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest


def uuid(number):
    return f"GPU-{number}abc-{number}"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Return a function that gives this process and its children that many GPUs, or GPUs of these models."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def install(gpus, **variables):
        models = ["NVIDIA H100"] * gpus if isinstance(gpus, int) else gpus
        rows = "".join(f"echo '{number}, {uuid(number)}, {model}'\n" for number, model in enumerate(models))
        (folder / "nvidia-smi").write_text(f"#!/bin/sh\n{rows or 'exit 6'}")
        (folder / "nvidia-smi").chmod(0o755)
        for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LOCAL_RANK"):
            monkeypatch.setenv(name, "")  # So that what the code under test sets is undone too.
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return install


class FakeCuda:
    """The part of `torch.cuda` that we call. Whatever would initialise CUDA fails until a device is in `used`."""

    def __init__(self):
        self.used, self.cached = set(), False

    def is_initialized(self):
        return bool(self.used)

    def device_count(self):
        return 8

    def memory_reserved(self, device):
        return int(device in self.used)

    def get_device_properties(self, device):
        assert self.used
        return SimpleNamespace(uuid=uuid(device).removeprefix("GPU-"))

    def device(self, device):
        assert device in self.used
        return nullcontext()

    def empty_cache(self):
        self.cached = False


@pytest.fixture
def cuda(monkeypatch):
    """Stand in for an imported torch, and return its `cuda`."""
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=(fake := FakeCuda())))
    return fake
