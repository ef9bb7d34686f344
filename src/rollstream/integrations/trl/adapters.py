"""Chooses how a peft model's weights reach the engines."""

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

from rollstream.errors import InputError
from rollstream.weights.sources import lora
from rollstream.weights.sources.adapter import check_only_lora
from rollstream.weights.sources.ranks import is_sharded
from rollstream.weights.sources.source import of_model


def fits_an_adapter(model: Any) -> bool:
    """Return whether a model differs from its base by nothing but plain LoRA, which engines apply without merging."""
    source = of_model(model)
    layers = list(lora.active_layers(source))
    try:
        check_only_lora(source, layers)
    except InputError:
        return False
    return bool(layers)


@contextmanager
def publishable(model: Any, output_dir: str) -> Iterator[Any]:
    """Yield the model, or a folder with its adapter if only peft can merge that, as it is with DoRA."""
    if not hasattr(model, "peft_config") or is_sharded(model) or _is_publishable(model):
        yield model
        return
    with TemporaryDirectory(prefix="rollstream-adapter-", dir=output_dir) as folder:
        model.save_pretrained(folder)
        yield folder


def _is_publishable(model: Any) -> bool:
    if fits_an_adapter(model):
        return True
    try:
        lora.merged(of_model(model), widen=False)
    except InputError:
        return False
    return all(config.peft_type == "LORA" for config in model.peft_config.values())
