"""Merges LoRA adapters into full weights, so that every engine loads them like any other checkpoint."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollstream.errors import InputError, describe
from rollstream.weights.checks import shapes_in

_PEFT_NAMES = re.compile(r"^base_model\.model\.|(?<=\.)base_layer\.")
_ADAPTER_PARTS = re.compile(r"\.(lora_\w+|modules_to_save|original_module)\.")


def is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").exists()


def merged_model(adapter: Path, base: str, engine_args: Mapping[str, Any]) -> Any:
    """Load the base model on the CPU, and return it with a saved adapter merged in."""
    given = shapes_in(adapter)
    try:
        import peft
        import transformers
    except ImportError as error:
        raise InputError(f"publishing a LoRA adapter needs the package {error.name}") from None
    options = {key: engine_args[key] for key in ("revision", "trust_remote_code") if key in engine_args}
    try:
        plain = transformers.AutoModelForCausalLM.from_pretrained(base, **options)
        model = peft.PeftModel.from_pretrained(plain, str(adapter))
    except Exception as error:
        raise InputError(f"the adapter in {adapter} does not fit {base}: {describe(error)[:500]}") from None
    # peft only warns of tensors that are missing or left over.
    wanted = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    if unmatched := sorted(name for name in wanted.keys() ^ given.keys() if name in wanted or "lora_" in name):
        raise InputError(f"the adapter in {adapter} does not fit {base}: only one of them has {unmatched[0]}")
    return model.merge_and_unload()


def merged(modules: Mapping[str, Any], tensors: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a peft model's state dict as its base model's, with the active adapters merged in.

    The model is not modified. A state dict that has no adapter is returned as it is.
    """
    if not any(_ADAPTER_PARTS.search(name) for name in tensors):
        return tensors
    plain = {name: tensor for name, tensor in tensors.items() if not _ADAPTER_PARTS.search(name)}
    for name, module in modules.items():
        if hasattr(module, "lora_A") and not module.merged and not module.disable_adapters:
            for adapter in module.active_adapters:
                if adapter in module.scaling:
                    weight = f"{name}.base_layer.weight"
                    plain[weight] = _with_update(plain.get(weight), name, module, adapter, tensors)
        elif hasattr(module, "original_module"):
            active = [adapter for adapter in module.active_adapters if adapter in module.modules_to_save]
            prefix = f"{name}.modules_to_save.{active[0]}." if active else f"{name}.original_module."
            plain |= {f"{name}.{key.removeprefix(prefix)}": t for key, t in tensors.items() if key.startswith(prefix)}
    return {_PEFT_NAMES.sub("", name): tensor for name, tensor in plain.items()}


def _with_update(weight: Any, name: str, module: Any, adapter: str, tensors: Mapping[str, Any]) -> Any:
    """Return a layer's weight plus one adapter's low-rank update. Raises InputError for anything but plain LoRA."""
    down, up = (tensors.get(f"{name}.lora_{part}.{adapter}.weight") for part in "AB")
    special = adapter in module.lora_variant or module.lora_bias.get(adapter)
    if special or weight is None or down is None or up is None or down.ndim != 2 or not weight.is_floating_point():
        raise InputError(
            f"{name} is not plain LoRA on an unquantised linear layer: "
            "save the adapter with `save_pretrained`, and publish that folder"
        )
    update = (up.float() @ down.float()) * module.scaling[adapter]
    return (weight.float() + (update.T if module.fan_in_fan_out else update)).to(weight.dtype).cpu()
