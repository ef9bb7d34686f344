"""What transformers knows of a model's architecture. transformers is imported only when it is asked."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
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


class Architecture:
    """The engines' model, as this process can build it."""

    def __init__(self, name: str, engine_args: Mapping[str, Any]) -> None:
        self.name, self._options = name, loading_options(engine_args)
        self._trust = {"trust_remote_code": self._options["trust_remote_code"]}

    def config(self) -> Any:
        """Read the model's config anew, since a model changes the one that it is built from."""
        import transformers

        return transformers.AutoConfig.from_pretrained(self.name, **self._options)

    def on_meta(self) -> Iterator[Any]:
        """Yield the model as each of its `model_classes` builds it, on the meta device."""
        import torch

        for auto in model_classes(self.config()):
            with MODEL_BUILD_LOCK, torch.device("meta"):
                model = auto.from_config(self.config(), **self._trust)
            yield model

    def loaded(self, dtype: str | None) -> Iterator[Any]:
        """Yield the model with its initial weights as each of its `model_classes` loads it, on the CPU."""
        for auto in model_classes(self.config()):
            with MODEL_BUILD_LOCK:
                model = auto.from_pretrained(self.name, dtype=dtype or "auto", **self._options)
            yield model

    def load_exactly(self, folder: Path) -> Any:
        """Load the checkpoint in a folder on the CPU. Returns None unless it has just the tensors of a model."""
        with suppress(Exception):  # The caller reports which tensors do not fit, which says more.
            import transformers

            for auto in model_classes(transformers.AutoConfig.from_pretrained(folder, **self._trust)):
                with MODEL_BUILD_LOCK:
                    model, found = auto.from_pretrained(folder, dtype="auto", output_loading_info=True, **self._trust)
                if not any(found.values()):
                    return model
        return None
