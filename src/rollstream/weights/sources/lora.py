"""Reads the LoRA layers of a peft model or a saved adapter, and merges them into full weights."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollstream.errors import InputError, describe
from rollstream.weights.checkpoint import Tensors, headers_in
from rollstream.weights.sources.source import Source

log = logging.getLogger(__name__)

ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_PARTS = re.compile(r"\.(lora_\w+|modules_to_save|original_module)\.")
_SAVE_IT = "save the adapter with `save_pretrained`, and publish that folder"
_PEFT_NAMES = re.compile(r"^base_model\.model\.|(?<=\.)base_layer\.")


@dataclass
class LoraLayer:
    """One active adapter of one linear layer."""

    module: Any
    name: str
    adapter: str

    @property
    def weight(self) -> str:
        """The name of the layer's own weight in the peft model."""
        return f"{self.name}.base_layer.weight"

    @property
    def parts(self) -> list[str]:
        """The names of the matrices A and B."""
        return [f"{self.name}.lora_{part}.{self.adapter}.weight" for part in "AB"]

    def is_plain(self, tensors: Tensors) -> bool:
        """Return whether the layer only adds the scaled product of B and A to a weight matrix."""
        special = self.adapter in self.module.lora_variant or self.module.lora_bias.get(self.adapter)
        return not special and all(len(tensors.shapes.get(name, ())) == 2 for name in (self.weight, *self.parts))

    def factors(self, tensors: Tensors) -> tuple[Any, Any]:
        """Return A and the scaled B, in float32."""
        down, up = (tensors.read(name).detach().float() for name in self.parts)
        return down, up * self.module.scaling[self.adapter]


def has_adapter(source: Source | Path) -> bool:
    """Return whether the source is a peft model or the folder of a saved adapter."""
    if isinstance(source, Path):
        return (source / ADAPTER_CONFIG).exists()
    return bool(source.modules) and any(ADAPTER_PARTS.search(name) for name in source.tensors.shapes)


def base_name(name: str) -> str:
    """Return the name in the base model of one of a peft model's tensors."""
    return _PEFT_NAMES.sub("", name)


def active_layers(source: Source) -> Iterator[LoraLayer]:
    for name, module in source.modules.items():
        if hasattr(module, "lora_A") and not module.merged and not module.disable_adapters:
            yield from (LoraLayer(module, name, each) for each in module.active_adapters if each in module.scaling)


def load_adapter(folder: Path, bases: Iterable[Any], base: str) -> Any:
    """Return the first of `bases` that a saved adapter fits, as a peft model. Each is a class of the model `base`."""
    given, faults = headers_in(folder), []
    # TRL saves its reference policy as `ref`, and transformers' trainer has its checkpoints in the final folder.
    beside = [path.parent.name for path in sorted(folder.glob(f"*/{ADAPTER_CONFIG}"))]
    if others := [name for name in beside if name != "ref" and not name.startswith("checkpoint-")]:
        log.warning("the adapter at the top of %s is published, and not the one in its folder %r", folder, others[0])
    try:
        import peft
    except ImportError as error:
        raise InputError(f"publishing a saved LoRA adapter needs the package {error.name}") from None
    try:
        for plain in bases:
            on_meta = plain.device.type == "meta"
            model = peft.PeftModel.from_pretrained(plain, str(folder), torch_device="cpu", low_cpu_mem_usage=on_meta)
            # peft only warns of tensors that are missing or left over.
            wanted = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
            if not (odd := sorted(name for name in wanted.keys() ^ given.keys() if name in wanted or "lora_" in name)):
                return model
            faults.append(f"only one of them has {odd[0]}")
    except Exception as error:
        faults.append(describe(error)[:500])
    raise InputError(f"the adapter in {folder} does not fit {base}: {faults[0]}")


def merge_saved(model: Any) -> Any:
    """Return the base model of a loaded adapter, with the adapter merged into it."""
    if not hasattr(model, "merge_and_unload"):
        raise InputError("this kind of adapter, such as a learned prompt, cannot be merged into the model's weights")
    uses = Counter(id(tensor) for _, tensor in model.named_parameters(remove_duplicate=False))
    for name, module in model.named_modules():
        weight = getattr(getattr(module, "base_layer", None), "weight", None)
        # peft's trainable tokens change both of two tied layers, as a merge does. Other adapters change only one.
        if uses[id(weight)] > 1 and not hasattr(module, "trainable_tokens_delta"):
            raise InputError(
                f"{name} shares its matrix with another layer, which a merge would change too: "
                "take tied embeddings and output layers out of the adapter's target_modules"
            )
    return model.merge_and_unload()


def merged(source: Source, widen: bool) -> Tensors:
    """Return a peft model's tensors as its base model's, with the active adapters merged in as each is read.

    The model is not modified. With `widen`, a merged weight stays in float32, so that it is rounded only once.
    """
    tensors = source.tensors
    plain = {name: name for name in tensors.shapes if not ADAPTER_PARTS.search(name)}
    for name, module in source.modules.items():
        if hasattr(module, "original_module"):
            if not hasattr(module, "modules_to_save"):
                raise InputError(f"{name} has trainable tokens: {_SAVE_IT}")
            active = [adapter for adapter in module.active_adapters if adapter in module.modules_to_save]
            prefix = f"{name}.modules_to_save.{active[0]}." if active else f"{name}.original_module."
            plain |= {f"{name}.{key.removeprefix(prefix)}": key for key in tensors.shapes if key.startswith(prefix)}
    layers: dict[str, list[LoraLayer]] = {}
    for layer in active_layers(source):
        if not layer.is_plain(tensors) or not layer.module.get_base_layer().weight.is_floating_point():
            raise InputError(f"{layer.name} is not plain LoRA on an unquantised linear layer: {_SAVE_IT}")
        layers.setdefault(layer.weight, []).append(layer)

    def read(name: str) -> Any:
        weight = total = tensors.read(name)
        for layer in layers.get(name, ()):
            down, up = layer.factors(tensors)
            total = total.float() + ((up @ down).T if layer.module.fan_in_fan_out else up @ down)
        return total if widen else total.to(weight.dtype)

    return Tensors(tensors.shapes, read).renamed({base_name(name): key for name, key in plain.items()})
