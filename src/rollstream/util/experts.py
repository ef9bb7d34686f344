"""Finds the layers of a transformers mixture of experts, and reads which experts each runs.

The `transformers` engine records routes with this and the trainer replays them with it, so both count layers alike. It
relies on one convention: a layer's experts are a child called `experts`, which is called with the indexes to run.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from rollstream.errors import InputError

_INDEX_DTYPES = (torch.int32, torch.int64)


class MoeLayer(NamedTuple):
    """One layer that has experts."""

    name: str
    block: nn.Module
    """The module that has both the router and the experts."""
    experts: nn.Module
    num_experts: int

    def on_route(self, callback: Callable[[Tensor], None]) -> RemovableHandle:
        """Call `callback` with the experts that are about to run, as `[tokens, top_k]`, in each forward pass."""

        def hook(_: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
            found = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.dtype in _INDEX_DTYPES]
            if len(found) != 1 or found[0].ndim < 2:
                raise InputError(f"the routes of {self} cannot be read: its experts are not given each token's indexes")
            callback(found[0].flatten(0, -2))

        return self.experts.register_forward_pre_hook(hook, with_kwargs=True)

    def __str__(self) -> str:
        return f"{self.name} ({type(self.block).__name__})"


def moe_layers(model: nn.Module) -> list[MoeLayer]:
    """Return the layers with experts of a model, which may be wrapped. Raises InputError if it has none."""
    layers = []
    for name, block in model.named_modules():
        # `getattr` would find the same experts again through a wrapper, such as FSDP's.
        if (experts := dict(block.named_children()).get("experts")) is not None:
            counts = {count for module in block.modules() if type(count := vars(module).get("num_experts")) is int}
            layers.append(layer := MoeLayer(name, block, experts, max(counts, default=0)))
            if not counts:
                raise InputError(f"the routes of {layer} cannot be read: it does not state `num_experts`")
            if getattr(block, "zero_expert_num", 0):
                raise InputError(f"the routes of {layer} cannot be read: it passes other indexes for its zero experts")
    if not layers:
        raise InputError(f"{type(model).__name__} has no module called `experts`: is it a mixture of experts?")
    return layers
