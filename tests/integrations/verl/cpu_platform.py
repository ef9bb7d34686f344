"""Lets verl train on a CPU, where VERL_USE_EXTERNAL_MODULES names this module and VERL_ENGINE_DEVICE is `cuda`."""

import contextlib

import torch
from verl.plugin.platform import set_platform
from verl.plugin.platform.platform_cuda import PlatformCUDA


class Device:
    """`torch.cpu`, with the functions of `torch.cuda` that verl calls for memory figures and checkpoints."""

    get_rng_state, set_rng_state = staticmethod(torch.get_rng_state), staticmethod(torch.set_rng_state)

    def __getattr__(self, name):
        if "memory" in name or name == "empty_cache":
            return lambda *_, **__: 0
        return getattr(torch.cpu, name)

    def mem_get_info(self, *_):
        return 1, 1

    def get_device_name(self, *_):
        return "CPU"


class Cpu(PlatformCUDA):
    device_name, device_module = "cpu", Device()

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, msg):
        return contextlib.nullcontext()

    def set_device(self, *_):
        pass

    manual_seed = manual_seed_all = synchronize = empty_cache = set_allocator_settings = set_device


set_platform(Cpu())
# verl asks for the back end `cpu:gloo,DEVICE:BACKEND`, and torch refuses one that names the CPU twice.
init_process_group = torch.distributed.init_process_group
torch.distributed.init_process_group = lambda backend, **rest: init_process_group("gloo", **rest)
