"""Turns a trainer's model, state dict or checkpoint folder into named tensors.

torch is imported only if the caller has imported it already, or if a folder has to be read.
"""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollstream.errors import InputError
from rollstream.weights.sources import lora
from rollstream.weights.sources.shards import LazyTensors, Tensors
from rollstream.wire.weights import ModelSpec

_WRAPPERS = re.compile(
    r"^(module\.|_orig_mod\.)+|(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)


def is_module(source: object) -> bool:
    return "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)


def is_sharded(source: Any) -> bool:
    """Return whether a model or state dict is sharded, so that no single rank has all of it."""
    if not (torch := sys.modules.get("torch")) or not torch.distributed.is_available():
        return False
    if not torch.distributed.is_initialized() or not (is_module(source) or isinstance(source, Mapping)):
        return False
    from torch.distributed.fsdp import FullyShardedDataParallel
    from torch.distributed.tensor import DTensor

    if isinstance(source, Mapping):
        return any(isinstance(tensor, DTensor) for tensor in source.values())
    wrapped = any(isinstance(module, FullyShardedDataParallel) for module in source.modules())
    return wrapped or any(_is_fsdp2(module) for module in source.modules()) or is_sharded(source.state_dict())


def _is_fsdp2(module: object) -> bool:
    from torch.distributed.fsdp import FSDPModule

    return isinstance(module, FSDPModule)


def gather(source: Any, sharded: bool) -> Tensors | Path | None:
    """Return the source's full state dict, or its path if it is a folder, or None if there is no source.

    For a sharded source this is a collective, after which only rank 0 has the tensors.
    """
    if source is None or isinstance(source, str | os.PathLike):
        return None if source is None else Path(source)
    if isinstance(source, Mapping):
        return _strip_wrappers(_gather_state_dict(source) if sharded else source)
    if not is_module(source):
        raise InputError(f"publish_weights takes a model, a state dict or a folder, not a {type(source).__name__}")
    if sharded:
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

        return get_model_state_dict(source, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    return _strip_wrappers(source.state_dict())


def _gather_state_dict(shards: Tensors) -> Tensors:
    import torch.distributed

    is_rank_0, whole = torch.distributed.get_rank() == 0, {}
    for name, tensor in shards.items():
        full = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        if is_rank_0:
            whole[name] = full.cpu()
    return whole


def _strip_wrappers(tensors: Tensors) -> Tensors:
    """Check a state dict, and remove the name parts that DDP, FSDP, compilation and activation checkpointing add."""
    if wrong := [name for name, tensor in tensors.items() if not isinstance(name, str) or not hasattr(tensor, "shape")]:
        raise InputError(f"a state dict maps names to tensors, and {wrong[0]!r} is not one: pass the model's part only")
    return {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}


def to_checkpoint_tensors(
    gathered: Tensors | Path, source: Any, model_spec: ModelSpec, engine_args: Mapping[str, Any]
) -> Tensors:
    """Return the tensors with any adapter merged in, and named as `save_pretrained` would name them."""
    if isinstance(gathered, Path):
        if not gathered.is_dir():
            raise InputError(f"{gathered} is not a folder")
        if not lora.is_adapter(gathered):
            return LazyTensors(gathered)
        source = lora.merged_model(gathered, model_spec.model, engine_args)
        gathered = source.state_dict()
    if not is_module(source):
        return gathered
    tensors = lora.merged({_WRAPPERS.sub("", name): module for name, module in source.named_modules()}, gathered)
    if transformers := sys.modules.get("transformers"):
        from transformers.core_model_loading import revert_weight_conversion

        if model := next((m for m in source.modules() if isinstance(m, transformers.PreTrainedModel)), None):
            tensors = revert_weight_conversion(model, dict(tensors))
    return tensors
