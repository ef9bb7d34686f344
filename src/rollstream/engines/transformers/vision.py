"""What a vision model needs besides token ids: its pixel inputs, and the positions that follow an image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from rollstream.config.engine import EngineConfig
from rollstream.errors import InputError
from rollstream.rendering.images import ImageProcessor
from rollstream.wire.media import Media


def open_processor(config: EngineConfig, hf_config: Any) -> ImageProcessor:
    """Return the model's image processor, once it has processed an image. Raises InputError if there is none."""
    if type(hf_config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not hasattr(hf_config, "vision_config"):
        raise InputError(f"{config.model} is a text model, and takes no images")
    processor = ImageProcessor.of(config)
    _ = processor.probe
    return processor


def image_inputs(
    processor: ImageProcessor, model: Any, tokens: Sequence[int], media: Sequence[Media]
) -> dict[str, Tensor]:
    """Return the model's further arguments for one sequence, on its device and with pixels in its dtype."""
    tensors = {name: torch.from_numpy(array) for name, array in processor.inputs([media], np.array([tokens])).items()}
    return {name: t.to(model.device, model.dtype if t.is_floating_point() else None) for name, t in tensors.items()}


class RopeDeltas:
    """Reads how far the positions after a prompt's images are from the tokens' indices, in a model with M-RoPE.

    Such a model gives an image fewer positions than tokens. It keeps the difference for its last prefill on itself, and
    would apply it to whichever sequence came next.
    """

    def __init__(self, model: Any) -> None:
        self._holders = [module for module in model.modules() if "rope_deltas" in vars(module)]

    def __bool__(self) -> bool:
        return bool(self._holders)

    def take(self) -> int:
        """Return the difference for the last forward pass, and make the model forget it."""
        found = [holder.rope_deltas for holder in self._holders if holder.rope_deltas is not None]
        for holder in self._holders:
            holder.rope_deltas = None
        return int(found[0]) if found else 0
