"""Random changes to a model's weights, or to a LoRA adapter on it, that stand for training."""

import math
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

_STRENGTH = 0.15
"""The root mean square of one change to a tensor, as a share of the mean magnitude of its values."""
_STRIDE = 23
"""One in this many of a large matrix's values changes, so that a delta stays small. A prime reaches every column."""
_LEAST_MAGNITUDE = 0.01
"""The magnitude that is assumed for a tensor of zeros, such as a new bias."""
_RANK = 8


@torch.no_grad()
def change_weights(model: Any, seed: int) -> None:
    """Add noise to every parameter."""
    random = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.is_floating_point():
            parameter.data = parameter.data.contiguous()
            stride = _STRIDE if parameter.ndim > 1 and parameter.numel() > 100 * _STRIDE else 1
            values = parameter.data.view(-1)[seed % stride :: stride]
            _add_noise(values, _STRENGTH * math.sqrt(stride) * _magnitude(values), random)


def with_adapter(model: Any, max_rank: int | None) -> Any:
    """Return the model with a new adapter on the linear layers of its decoder, apart from experts and their routers."""
    from peft import LoraConfig, get_peft_model

    decoder = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    targets = {
        name: module
        for name, module in model.named_modules()
        if module in decoder and isinstance(module, torch.nn.Linear | Conv1D)
        if "expert" not in name and not {"gate", "router"} & set(name.split("."))
    }
    rank, transposed = min(_RANK, max_rank or _RANK), any(isinstance(module, Conv1D) for module in targets.values())
    torch.manual_seed(0)
    # A scale other than 1 shows an engine that ignores it.
    settings = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(targets), fan_in_fan_out=transposed)
    return get_peft_model(model, settings).eval()


@torch.no_grad()
def change_adapter(model: Any, seed: int) -> None:
    """Add noise to both matrices of each of an adapter's layers, with about the effect of `change_weights`."""
    from peft.tuners.lora import LoraLayer

    random = torch.Generator().manual_seed(seed)
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight
            _add_noise(down, _STRENGTH * _magnitude(down), random)
            gain = layer.scaling["default"] * float(down.norm()) / math.sqrt(down.shape[1])
            _add_noise(up, _STRENGTH * _magnitude(layer.get_base_layer().weight) / gain, random)


def _magnitude(values: Any) -> float:
    return float(values.abs().mean(dtype=torch.float32)) or _LEAST_MAGNITUDE


def _add_noise(values: Any, deviation: float, random: torch.Generator) -> None:
    values.copy_(values.float() + deviation * torch.randn(values.shape, generator=random))
