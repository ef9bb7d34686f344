"""Reads what a published LoRA adapter is made of, for the engines that apply one. Nothing here imports torch."""

import json
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from rollstream.errors import InputError, describe
from rollstream.weights.sources.lora import ADAPTER_CONFIG, ADAPTER_FILE

_PREFIX = "base_model.model."


class AdaptedLayer(NamedTuple):
    """The keys of a layer's two matrices in the adapter's file, and their sizes."""

    a: str
    b: str
    rank: int
    inputs: int
    outputs: int


def read_adapter(folder: Path) -> dict[str, AdaptedLayer]:
    """Return an adapter's layers, by their names in the model's checkpoint.

    Raises InputError unless it has the form that `Engine.load_adapter` describes, since an engine applies no more.
    """
    try:
        settings = json.loads((folder / ADAPTER_CONFIG).read_text())
        with safe_open(folder / ADAPTER_FILE, "np") as file:
            shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"{folder} holds no adapter: {describe(error)}") from None
    rank, layers = settings.get("r"), {}
    if settings.get("lora_alpha") != rank or settings.get("use_rslora") or settings.get("alpha_pattern"):
        raise InputError(f"the adapter in {folder} has a scaling other than 1: publish it with `publish_weights`")
    for a in shapes:
        name = a.removeprefix(_PREFIX).removesuffix(".lora_A.weight")
        if a == f"{_PREFIX}{name}.lora_A.weight":
            match shapes[a], shapes.get(b := f"{_PREFIX}{name}.lora_B.weight"):
                case [rows, inputs], [outputs, columns] if rows == columns == rank:
                    layers[name] = AdaptedLayer(a, b, rank, inputs, outputs)
    for key in sorted(shapes.keys() - {key for layer in layers.values() for key in (layer.a, layer.b)}):
        raise InputError(f"{key} in {folder} is not one of a pair of LoRA matrices of rank {rank}")
    if not layers:
        raise InputError(f"the adapter in {folder} has no tensors")
    return layers
