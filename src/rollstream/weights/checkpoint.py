"""Reads and writes folders of safetensors: a tensor at a time when reading, and a shard at a time when writing."""

import itertools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from rollstream.errors import InputError
from rollstream.weights.conversion import Shapes

INDEX = "model.safetensors.index.json"
SHARD_BYTES = 256 << 20
"""The most bytes in one file, unless a single tensor is larger."""


@dataclass
class Tensors:
    """Named tensors, each of which is gathered, converted or read from disk only when it is asked for."""

    shapes: Shapes
    """The shape of each tensor, in the order in which they are cheapest to read."""
    read: Callable[[str], Any]

    def items(self, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
        return ((name, self.read(name)) for name in names)

    def renamed(self, old_names: Mapping[str, str]) -> "Tensors":
        """Return the tensors that are the values of `old_names`, under its keys."""
        return Tensors({new: self.shapes[old] for new, old in old_names.items()}, lambda new: self.read(old_names[new]))


class Stored(NamedTuple):
    """A tensor as the header of its file describes it. `dtype` is in safetensors' terms, such as `BF16`."""

    path: Path
    shape: tuple[int, ...]
    dtype: str


def headers_in(folder: Path) -> dict[str, Stored]:
    """Describe the tensors of every safetensors file in a folder. Raises InputError if there is none."""
    if not (paths := sorted(folder.glob("*.safetensors"))):
        raise InputError(f"there is no .safetensors file in {folder}")
    return headers_of(paths)


def shapes_in(folder: Path) -> Shapes:
    return {name: each.shape for name, each in headers_in(folder).items()}


def headers_of(paths: Iterable[Path]) -> dict[str, Stored]:
    """Describe the tensors of these files. Raises InputError if one is truncated, or if a tensor is in two."""
    stored: dict[str, Stored] = {}
    for path in paths:
        try:
            with safe_open(path, "numpy") as file:
                views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                found = {name: Stored(path, tuple(view.get_shape()), view.get_dtype()) for name, view in views.items()}
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} is damaged: {error}") from None
        if twice := found.keys() & stored.keys():
            raise InputError(f"{min(twice)} is in {path} and in another file there: is one left from an earlier save?")
        stored |= found
    return stored


def tensors_of(stored: Mapping[str, Stored]) -> Tensors:
    framework = "pt" if find_spec("torch") else "numpy"

    def read(name: str) -> Any:
        # A file is mapped for as long as it is open, so keeping them open would bring the whole model into memory.
        with safe_open(stored[name].path, framework) as file:
            return file.get_tensor(name)

    return Tensors({name: each.shape for name, each in stored.items()}, read)


def write_shards(tensors: Iterable[tuple[str, Any]], folder: Path, stem: str = "model") -> dict[str, str]:
    """Write tensors as safetensors, holding no more than a shard and one tensor. Returns the file of each."""
    files: dict[str, str] = {}
    shard: dict[str, Any] = {}
    size, numbers = 0, itertools.count(1)

    def flush() -> None:
        nonlocal size
        if shard:
            save(shard, path := folder / f"{stem}-{next(numbers):05d}.safetensors")
            files.update(dict.fromkeys(shard, path.name))
            shard.clear()
            size = 0

    for name, tensor in tensors:
        if size + tensor.nbytes > SHARD_BYTES:
            flush()
        shard[name], size = tensor if isinstance(tensor, np.ndarray) else tensor.cpu(), size + tensor.nbytes
        del tensor
        if size >= SHARD_BYTES:
            flush()
    flush()
    return files


def write_index(folder: Path, files: Mapping[str, str]) -> None:
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def save(tensors: Mapping[str, Any], path: Path) -> None:
    """Write one safetensors file."""
    if all(isinstance(tensor, np.ndarray) for tensor in tensors.values()):
        import safetensors.numpy

        arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
        safetensors.numpy.save_file(arrays, path, {"format": "pt"})
    else:
        import safetensors.torch

        safetensors.torch.save_file(
            dict(zip(tensors, _unshared(tensors.values()), strict=True)), path, {"format": "pt"}
        )
    # safetensors leaves a file that only its owner can read, and engines may run as another user.
    path.chmod(path.parent.stat().st_mode & 0o666)


def _unshared(tensors: Collection[Any]) -> Iterator[Any]:
    """Yield the tensors as contiguous torch tensors, copying those that share memory, which safetensors refuses."""
    import torch

    storages: set[int] = set()
    for given in tensors:
        tensor = torch.as_tensor(given).detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        yield tensor.clone() if storage in storages else tensor
        storages.add(storage)
