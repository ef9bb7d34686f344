"""What transformers knows of a model's architecture. transformers is imported only when it is asked."""

import threading
from collections.abc import Iterator, Mapping
from typing import Any

MODEL_BUILD_LOCK = threading.Lock()
"""The lock for building a model. transformers patches its classes meanwhile, so two builds at once would conflict."""


def loading_options(engine_args: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of `from_pretrained` that make it load what the engines loaded."""
    return {"revision": engine_args.get("revision"), "trust_remote_code": bool(engine_args.get("trust_remote_code"))}


def model_classes(hf_config: Any) -> list[Any]:
    """Return the auto classes that can load a model: that for text first, and then that for images and text.

    For a VLM the first may be the language model alone, whose tensors have other names than in the whole.
    """
    import transformers

    known = {
        transformers.AutoModelForCausalLM: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.AutoModelForImageTextToText: transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    }
    remote = getattr(hf_config, "auto_map", None) or {}
    found = [auto for auto, configs in known.items() if type(hf_config) in configs or auto.__name__ in remote]
    return found or [transformers.AutoModelForCausalLM]


def model_class(hf_config: Any) -> Any:
    """Return the auto class that loads a model for generating text."""
    return model_classes(hf_config)[0]


def meta_models(model: str, engine_args: Mapping[str, Any]) -> Iterator[Any]:
    """Yield the model as each of its `model_classes` builds it, on the meta device."""
    import torch
    import transformers

    options = loading_options(engine_args)
    for auto in model_classes(transformers.AutoConfig.from_pretrained(model, **options)):
        hf_config = transformers.AutoConfig.from_pretrained(model, **options)  # A model changes its config.
        with MODEL_BUILD_LOCK, torch.device("meta"):
            built = auto.from_config(hf_config, trust_remote_code=options["trust_remote_code"])
        yield built
