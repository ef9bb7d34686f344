"""Faster linear layers on a CPU, through oneDNN's packed weights.

Decoding on a CPU is mostly products of a few rows with large matrices. oneDNN does those faster on a copy of each
matrix in its own layout than torch's default does on the matrix itself.
"""

from functools import partial
from typing import Any

import psutil
import torch
from torch import Tensor, nn

_MIN_PACKED_ELEMENTS = 1 << 16
_TYPICAL_ROWS = 32


def packable_layers(model: nn.Module) -> list[nn.Linear]:
    """Return the linear layers that are worth packing.

    The list is empty if this build of torch lacks the operators, or if there is too little memory for the copies.
    """
    if not all(hasattr(torch.ops.mkldnn, name) for name in ("_reorder_linear_weight", "_linear_pointwise")):
        return []
    layers = [
        layer
        for layer in model.modules()
        if type(layer) is nn.Linear
        and (layer.weight.device.type, layer.weight.dtype) == ("cpu", torch.float32)
        and layer.weight.numel() >= _MIN_PACKED_ELEMENTS
    ]
    return layers if 3 * sum(layer.weight.nbytes for layer in layers) < psutil.virtual_memory().available else []


def pack(layers: list[nn.Linear]) -> None:
    """Make each layer multiply by a packed copy of its weight. Call this again whenever the weights change."""
    for layer in layers:
        packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, _TYPICAL_ROWS)
        layer.forward = partial(_multiply, packed, layer.bias)  # type: ignore[method-assign]


def _multiply(packed: Tensor, bias: Tensor | None, rows: Tensor) -> Any:
    return torch.ops.mkldnn._linear_pointwise(rows.contiguous(), packed, bias, "none", [], "")
