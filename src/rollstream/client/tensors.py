"""Turns whatever a trainer has into named tensors on the CPU, and writes those as a checkpoint.

torch is imported only where the caller has done so, or where a folder has to be read.
"""

import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from rollstream.client import lora
from rollstream.engines.layout import check_fit, shapes_in
from rollstream.errors import InputError
from rollstream.wire.weights import Intake

Tensors = Mapping[str, Any]

_SHARD_BYTES = 2 << 30
_WRAPPERS = re.compile(
    r"^(module\.|_orig_mod\.)+|(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)


def is_module(source: object) -> bool:
    return "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)


def is_sharded(source: Any) -> bool:
    """Whether no one rank has all of it."""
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
    """A folder stays one. For a sharded source this is a collective, after which rank 0 alone has the tensors."""
    if source is None or isinstance(source, str | os.PathLike):
        return None if source is None else Path(source)
    if isinstance(source, Mapping):
        return _unwrapped(_whole(source) if sharded else source)
    if not is_module(source):
        raise InputError(f"publish_weights takes a model, a state dict or a folder, not a {type(source).__name__}")
    if sharded:
        from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

        return get_model_state_dict(source, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    return _unwrapped(source.state_dict())


def _whole(shards: Tensors) -> Tensors:
    import torch.distributed

    first, whole = torch.distributed.get_rank() == 0, {}
    for name, tensor in shards.items():
        full = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        if first:
            whole[name] = full.cpu()
    return whole


def _unwrapped(tensors: Tensors) -> Tensors:
    if wrong := [name for name, tensor in tensors.items() if not isinstance(name, str) or not hasattr(tensor, "shape")]:
        raise InputError(f"a state dict maps names to tensors, and {wrong[0]!r} is not one: pass the model's part only")
    return {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}


def on_disk_form(gathered: Tensors | Path, source: Any, intake: Intake, engine_args: Mapping[str, Any]) -> Tensors:
    """With any adapter merged in, and named as `save_pretrained` would."""
    if isinstance(gathered, Path):
        if not gathered.is_dir():
            raise InputError(f"{gathered} is not a folder")
        if not lora.is_adapter(gathered):
            return _Files(gathered)
        source = lora.merged_model(gathered, intake.model, engine_args)
        gathered = source.state_dict()
    if not is_module(source):
        return gathered
    tensors = lora.merged({_WRAPPERS.sub("", name): module for name, module in source.named_modules()}, gathered)
    if transformers := sys.modules.get("transformers"):
        from transformers.core_model_loading import revert_weight_conversion

        if model := next((m for m in source.modules() if isinstance(m, transformers.PreTrainedModel)), None):
            tensors = revert_weight_conversion(model, dict(tensors))
    return tensors


class _Files(Mapping[str, Any]):
    """A checkpoint folder, read a tensor at a time."""

    def __init__(self, folder: Path) -> None:
        self.shapes = shapes_in(folder)
        files = [safe_open(path, "pt" if find_spec("torch") else "numpy") for path in folder.glob("*.safetensors")]
        self._homes = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def __getitem__(self, name: str) -> Any:
        return self._homes[name].get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __len__(self) -> int:
        return len(self._homes)


def write(tensors: Tensors, folder: Path, intake: Intake) -> None:
    """Check the tensors and write them as safetensors, holding a copy of no more than one file's worth."""
    shapes = tensors.shapes if isinstance(tensors, _Files) else {name: tuple(t.shape) for name, t in tensors.items()}
    check_fit(shapes, intake.layout)
    if not shapes:
        raise InputError("these weights have no tensors")
    tied = intake.layout.tied if intake.layout else {}
    for name in tied.keys() & shapes.keys():
        if not bool((tensors[name] == tensors[tied[name]]).all()) and _finite(tensors[name]):
            raise InputError(f"{name} differs from {tied[name]}, and the engines' model ties the two")
    homes: dict[str, str] = {}
    for number, shard in enumerate(_shards(tensors, [name for name in shapes if name not in tied]), 1):
        _save(shard, path := folder / f"model-{number:05d}.safetensors")
        homes |= dict.fromkeys(shard, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


def _shards(tensors: Tensors, names: list[str]) -> Iterator[dict[str, Any]]:
    shard: dict[str, Any] = {}
    size = 0
    for name in names:
        tensor = tensors[name]
        if getattr(tensor, "is_meta", False):
            raise InputError(f"{name} has no data here: it is on the meta device")
        if not _finite(tensor):
            raise InputError(f"{name} holds NaN or infinity, so these weights are refused")
        if shard and size + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name], size = tensor, size + tensor.nbytes
    yield shard


def _finite(tensor: Any) -> bool:
    if isinstance(tensor, np.ndarray):
        return bool(np.isfinite(tensor).all())
    # torch has no `isfinite` for some 8-bit floats.
    return bool((tensor.float() if tensor.element_size() == 1 else tensor).isfinite().all())


def _save(shard: dict[str, Any], path: Path) -> None:
    if all(isinstance(tensor, np.ndarray) for tensor in shard.values()):
        import safetensors.numpy

        arrays = {name: np.array(array, order="C") for name, array in shard.items()}
        safetensors.numpy.save_file(arrays, path, {"format": "pt"})
    else:
        import safetensors.torch
        import torch

        # Copies, since safetensors refuses tensors that share memory.
        copies = {name: torch.as_tensor(t).detach().to("cpu", copy=True).contiguous() for name, t in shard.items()}
        safetensors.torch.save_file(copies, path, {"format": "pt"})
    # safetensors leaves a file that only its owner can read, and engines may run as another user.
    path.chmod(path.parent.stat().st_mode & 0o666)
