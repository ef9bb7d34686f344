"""Reads and writes folders of safetensors: a tensor at a time when reading, and a file at a time when writing."""

import json
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from rollstream.errors import InputError
from rollstream.weights.checks import check_fit, shapes_in
from rollstream.wire.weights import ModelSpec

Tensors = Mapping[str, Any]

_SHARD_BYTES = 2 << 30


class LazyTensors(Mapping[str, Any]):
    """The tensors of a checkpoint folder by name, each read from disk when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self.shapes = shapes_in(folder)
        files = [safe_open(path, "pt" if find_spec("torch") else "numpy") for path in folder.glob("*.safetensors")]
        self._file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def __getitem__(self, name: str) -> Any:
        return self._file_of[name].get_tensor(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._file_of)

    def __len__(self) -> int:
        return len(self._file_of)


def write(tensors: Tensors, folder: Path, model_spec: ModelSpec) -> None:
    """Check the tensors and write them as safetensors, copying no more than one file's worth at a time."""
    shapes = (
        tensors.shapes if isinstance(tensors, LazyTensors) else {name: tuple(t.shape) for name, t in tensors.items()}
    )
    check_fit(shapes, model_spec.layout)
    if not shapes:
        raise InputError("these weights have no tensors")
    tied = model_spec.layout.tied if model_spec.layout else {}
    for name in tied.keys() & shapes.keys():
        if not bool((tensors[name] == tensors[tied[name]]).all()) and _finite(tensors[name]):
            raise InputError(f"{name} differs from {tied[name]}, and the engines' model ties the two")
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(_shards(tensors, [name for name in shapes if name not in tied]), 1):
        _save(shard, path := folder / f"model-{number:05d}.safetensors")
        weight_map |= dict.fromkeys(shard, path.name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _shards(tensors: Tensors, names: list[str]) -> Iterator[dict[str, Any]]:
    """Yield the named tensors in groups of one file each. Raises InputError for one without data or not finite."""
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

        # The tensors are copied, since safetensors refuses tensors that share memory.
        copies = {name: torch.as_tensor(t).detach().to("cpu", copy=True).contiguous() for name, t in shard.items()}
        safetensors.torch.save_file(copies, path, {"format": "pt"})
    # safetensors leaves a file that only its owner can read, and engines may run as another user.
    path.chmod(path.parent.stat().st_mode & 0o666)
