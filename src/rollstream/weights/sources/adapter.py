"""Writes a LoRA adapter in the one form that engines load.

That form is a PEFT folder with one rank for all layers and a scaling of 1. rsLoRA, per-layer ranks and alphas, and
several active adapters are all folded into it, since vLLM ignores some of those settings.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rollstream.errors import InputError
from rollstream.weights.architecture import Architecture
from rollstream.weights.checkpoint import Tensors, headers_in, save, tensors_of
from rollstream.weights.checks import check_values, sample_of
from rollstream.weights.conversion import conversions, renamed
from rollstream.weights.sources import lora
from rollstream.weights.sources.source import Source, of_model
from rollstream.wire.weights import Layout

_REMEDY = "set `training.weights` to `full` or `delta`, which merge an adapter"
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
"""The values of peft's `init_lora_weights` that leave the base model as it is."""


def write_adapter(source: Source | Path, layout: Layout | None, architecture: Architecture, folder: Path) -> None:
    """Write the source's adapter into `folder`. Raises InputError unless it is all that sets the source apart."""
    import torch

    if isinstance(source, Path) and lora.has_adapter(source):
        source = _open_saved(source, architecture)
    if isinstance(source, Path) or not (layers := list(lora.active_layers(source))):
        raise InputError(
            "with `training.weights: adapter`, publish a peft model whose LoRA adapter is active and not merged, "
            "or the folder of a saved adapter"
        )
    check_only_lora(source, layers)
    in_peft = {lora.base_name(name): name for name in source.tensors.shapes if not lora.ADAPTER_PARTS.search(name)}
    on_disk = {name: name for name in in_peft}
    if layout and source.pretrained:
        on_disk = renamed(conversions(source.pretrained, in_peft, layout.shapes))
        _check_same_base(source, {name: in_peft[key] for key, name in on_disk.items()}, layout)

    factors: dict[str, list[tuple[Any, Any]]] = {}
    for layer in layers:
        down, up = (factor.cpu() for factor in layer.factors(source.tensors))
        name = on_disk.get(lora.base_name(layer.weight))
        shape = (len(up), down.shape[1])[:: -1 if layer.module.fan_in_fan_out else 1]
        if name is None or (layout and layout.shapes.get(name) != shape):
            raise InputError(f"the engines' checkpoint has no matrix for {layer.name}, of shape {list(shape)}")
        factors.setdefault(name.removesuffix(".weight"), []).append((down, up))
    rank = max(sum(len(down) for down, _ in pairs) for pairs in factors.values())
    tensors = {}
    for name, pairs in factors.items():
        down, up = torch.cat([down for down, _ in pairs]), torch.cat([up for _, up in pairs], dim=1)
        tensors[f"base_model.model.{name}.lora_A.weight"] = torch.nn.functional.pad(down, (0, 0, 0, rank - len(down)))
        tensors[f"base_model.model.{name}.lora_B.weight"] = torch.nn.functional.pad(up, (0, rank - len(down)))
    for name, tensor in tensors.items():
        check_values(name, tensor)
    save(tensors, folder / lora.ADAPTER_FILE)
    targets = sorted({name.rpartition(".")[2] for name in factors})
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets, "bias": "none"}
    (folder / lora.ADAPTER_CONFIG).write_text(json.dumps(settings))


def _open_saved(folder: Path, architecture: Architecture) -> Source:
    """Open a saved adapter without loading its base model. peft reads its settings, and the folder has its values."""
    source = of_model(lora.load_adapter(folder, architecture.on_meta(), architecture.name))
    on_meta, saved = source.tensors, tensors_of(headers_in(folder))

    def read(name: str) -> Any:
        return saved.read(name.replace(".default.", ".")) if ".lora_" in name else on_meta.read(name)

    # peft also saves what was trained whole, such as resized embeddings.
    trained = [name for name in saved.shapes if ".lora_" not in name]
    return replace(source, tensors=Tensors(on_meta.shapes, read), trainable=trained)


def check_only_lora(source: Source, layers: list[lora.LoraLayer]) -> None:
    """Raise InputError if the model differs from its base by more than plain LoRA on linear layers."""
    output_layer = source.pretrained and source.pretrained.get_output_embeddings()
    for layer in layers:
        if not layer.is_plain(source.tensors) or layer.module is output_layer:
            raise InputError(f"{layer.name} is not plain LoRA on a linear layer of the model's blocks: {_REMEDY}")
    for name, module in source.modules.items():
        if hasattr(module, "original_module") or getattr(module, "merged", False):
            raise InputError(f"{name} is trained whole or merged, which an adapter cannot carry: {_REMEDY}")
    if trained := [name for name in source.trainable if ".lora_" not in name]:
        raise InputError(f"{trained[0]} is trained, and is no part of the adapter: freeze it, or {_REMEDY}")
    settings = getattr(source.pretrained, "peft_config", {})
    for config in (settings[name] for name in {layer.adapter for layer in layers} & settings.keys()):
        changes_base = {
            "init_lora_weights": config.init_lora_weights not in _PLAIN_INITS,
            "bias": config.bias != "none",
            "layer_replication": config.layer_replication,
        }
        if key := next((key for key, changes in changes_base.items() if changes), None):
            raise InputError(f"an adapter with {key}={getattr(config, key)!r} changes the base model too: {_REMEDY}")


def _check_same_base(source: Source, in_peft: dict[str, str], layout: Layout) -> None:
    """Raise InputError if the trainer's base model is not the engines'. One that it has quantised is not compared."""
    for name in layout.samples.keys() & in_peft.keys():
        weight = source.tensors.read(in_peft[name])
        if weight.is_meta or weight.element_size() == 1 or tuple(weight.shape) != layout.shapes[name]:
            continue
        if not np.allclose(sample_of(weight), layout.samples[name], rtol=2**-7, atol=1e-7):
            raise InputError(f"the adapter's base model is not the engines' ({name} differs): load that, or {_REMEDY}")
