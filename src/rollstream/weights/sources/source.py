"""Opens what a trainer publishes: a model, a state dict or a folder.

torch is imported only if the caller has imported it already, or if a folder has to be read.
"""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollstream.errors import InputError
from rollstream.weights.checkpoint import Tensors
from rollstream.weights.sources.ranks import Ranks, is_sharded

_WRAPPERS = re.compile(
    r"^(module\.|_orig_mod\.)+|(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)


@dataclass
class Source:
    """A model or a state dict, without the names that DDP, FSDP, compilation and activation checkpointing add."""

    tensors: Tensors
    modules: dict[str, Any] = field(default_factory=dict)
    """A model's modules by name. A state dict has none."""
    trainable: list[str] = field(default_factory=list)
    """The names of a model's parameters that take gradients."""
    ranks: Ranks | None = None
    """What gathers the tensors, if they are sharded."""

    @property
    def pretrained(self) -> Any:
        """The outermost transformers model among the modules, or None."""
        if not (transformers := sys.modules.get("transformers")):
            return None
        return next((m for m in self.modules.values() if isinstance(m, transformers.PreTrainedModel)), None)


def open_source(weights: Any) -> Source | Path | None:
    """Return the source, a folder's path, or None for no weights. For a sharded source this is a collective."""
    if weights is None or isinstance(weights, str | os.PathLike):
        return None if weights is None else Path(weights)
    torch, sharded = sys.modules.get("torch"), is_sharded(weights)
    if isinstance(weights, Mapping):
        return _of_state_dict(weights, sharded) if weights else None
    if torch and isinstance(weights, torch.nn.Module):
        return of_model(weights, sharded)
    raise InputError(f"publish_weights takes a model, a state dict or a folder, not a {type(weights).__name__}")


def of_model(model: Any, sharded: bool = False) -> Source:
    if sharded:
        from torch.distributed.checkpoint.state_dict import get_model_state_dict

    source = _of_state_dict(get_model_state_dict(model) if sharded else model.state_dict(), sharded)
    source.modules = {_WRAPPERS.sub("", f"{name}.")[:-1]: module for name, module in model.named_modules()}
    source.trainable = [_WRAPPERS.sub("", name) for name, tensor in model.named_parameters() if tensor.requires_grad]
    return source


def _of_state_dict(given: Mapping[str, Any], sharded: bool) -> Source:
    if wrong := [name for name, tensor in given.items() if not isinstance(name, str) or not hasattr(tensor, "shape")]:
        raise InputError(f"a state dict maps names to tensors, and {wrong[0]!r} is not one: pass the model's part only")
    state = {_WRAPPERS.sub("", name): tensor for name, tensor in given.items()}
    shapes, ranks = {name: tuple(tensor.shape) for name, tensor in state.items()}, Ranks(state) if sharded else None
    return Source(Tensors(shapes, ranks.gather if ranks else state.__getitem__), ranks=ranks)
