"""Writes a source as a checkpoint of the engines' model, a tensor at a time: gather, convert, cast, check, write."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from rollstream.errors import InputError
from rollstream.weights.architecture import Architecture
from rollstream.weights.checkpoint import Tensors, headers_in, tensors_of, write_index, write_shards
from rollstream.weights.checks import check_fit, check_reloadable, check_values, misfits
from rollstream.weights.conversion import conversions
from rollstream.weights.sources import lora
from rollstream.weights.sources.source import Source, of_model
from rollstream.wire.weights import Layout


def write_full(source: Source | Path, layout: Layout | None, architecture: Architecture, folder: Path) -> None:
    """Write the source's weights into `folder`, with any adapter merged in. Raises InputError for bad weights."""
    check_reloadable(layout)
    if isinstance(source, Path):
        source = _open_folder(source, layout, architecture)
    if source.ranks and layout and layout.dtype and not lora.has_adapter(source):
        source.ranks.narrow(layout.dtype, unless={layout.shapes[name] for name in layout.uncast})
    tensors = lora.merged(source, widen=bool(layout and layout.dtype)) if lora.has_adapter(source) else source.tensors
    if layout:
        tensors = _as_on_disk(tensors, source.pretrained, layout, architecture)
    elif model := source.pretrained:
        from transformers.core_model_loading import revert_weight_conversion

        saved = revert_weight_conversion(model, dict(tensors.items(tensors.shapes)))
        tensors = Tensors({name: tuple(tensor.shape) for name, tensor in saved.items()}, saved.pop)
    check_fit(tensors.shapes, layout)
    if not tensors.shapes:
        raise InputError("these weights have no tensors")
    write_index(folder, write_shards(_checked(tensors, layout or Layout({})), folder))


def _open_folder(folder: Path, layout: Layout | None, architecture: Architecture) -> Source:
    """Open a folder where it is, if it is in the engines' layout. transformers loads any other into memory."""
    dtype = layout.dtype if layout else None
    if lora.has_adapter(folder):
        return of_model(lora.merge_saved(lora.load_adapter(folder, architecture.loaded(dtype), architecture.name)))
    tensors, settings = tensors_of(headers_in(folder)), folder / "config.json"
    if not layout or not settings.is_file():
        return Source(tensors)
    if b'"quantization_config"' in settings.read_bytes() and json.loads(settings.read_bytes())["quantization_config"]:
        raise InputError(f"the weights in {folder} are quantised: publish a 16-bit checkpoint")
    if misfits(tensors.shapes, layout) and (model := architecture.load_exactly(folder)):
        return of_model(model)
    return Source(tensors)


def _as_on_disk(tensors: Tensors, model: Any, layout: Layout, architecture: Architecture) -> Tensors:
    """Return the tensors as the engines' checkpoint has them.

    A state dict may be named as on disk, or as in any class of the model. If none fits, it is returned as it is.
    """
    if model:
        return _converted(tensors, model, layout)
    if misfits(tensors.shapes, layout):
        with suppress(Exception):  # This process may lack transformers, or the model's config.
            for candidate in architecture.on_meta():
                if not misfits((converted := _converted(tensors, candidate, layout)).shapes, layout):
                    return converted
    return tensors


def _converted(tensors: Tensors, model: Any, layout: Layout) -> Tensors:
    import torch

    found = [c for c in conversions(model, tensors.shapes, layout.shapes) if c.in_model.keys() <= tensors.shapes.keys()]
    taken = {*layout.unused, *(name for each in found for name in each.in_model)}
    shapes = {name: shape for name, shape in tensors.shapes.items() if name not in taken}
    made_by: dict[str, int] = {}
    for number, each in enumerate(found):
        made = each.revert(lambda name: torch.empty(tensors.shapes[name], device="meta"), model, layout.shapes)
        shapes |= {name: tuple(tensor.shape) for name, tensor in made.items()}
        made_by |= dict.fromkeys(made, number)

    @lru_cache(1)  # The tensors of one conversion, such as a layer's experts, are read one after the other.
    def revert(number: int) -> dict[str, Any]:
        return found[number].revert(lambda name: torch.as_tensor(tensors.read(name)), model, layout.shapes)

    return Tensors(shapes, lambda name: revert(made_by[name])[name] if name in made_by else tensors.read(name))


def _checked(tensors: Tensors, layout: Layout) -> Iterator[tuple[str, Any]]:
    """Yield the tensors to send, in the engines' dtype. Of two that are tied, only one is sent."""
    uncast = set(layout.uncast)
    for name, tensor in tensors.items(name for name in tensors.shapes if name not in layout.tied):
        sent = tensor if name in uncast else _cast(name, tensor, layout.dtype)
        check_values(name, sent)
        for copy, source in layout.tied.items():
            if source == name and copy in tensors.shapes and not _equal(tensors.read(copy), tensor):
                raise InputError(f"{copy} differs from {name}, and the engines' model ties the two")
        del tensor  # Each may be a copy, which would stay in memory while the next is made.
        yield name, sent
        del sent


def _cast(name: str, tensor: Any, dtype: str | None) -> Any:
    """Return a matrix in the engines' dtype, unless that is wider. Vectors are small, and some are kept in float32."""
    if isinstance(tensor, np.ndarray) or not dtype or tensor.ndim < 2:
        return tensor
    if name.endswith("weight") and (tensor.element_size() == 1 or not tensor.is_floating_point()):
        raise InputError(f"{name} is quantised to {tensor.dtype}: publish a 16-bit checkpoint")
    target = getattr(sys.modules["torch"], dtype)
    is_as_wide = tensor.is_floating_point() and tensor.element_size() >= target.itemsize
    return tensor.detach().to(target) if is_as_wide else tensor


def _equal(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) or isinstance(other, np.ndarray):
        return bool(np.array_equal(one, other))
    return one.data_ptr() == other.data_ptr() or bool(one.to(other).equal(other))
