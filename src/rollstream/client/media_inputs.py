"""`batch["media"]`: the arguments that a vision model needs beside `input_ids`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollstream.errors import InputError
from rollstream.rendering.images import ImageProcessor
from rollstream.wire import Experience
from rollstream.wire.media import ProcessorSpec

if TYPE_CHECKING:
    import torch

_UNPACKABLE = ("grid_thw", "token_type_ids")
"""The endings of the inputs from which a model derives each row's positions (M-RoPE) or attention mask."""


class MediaInputs(dict[str, Any]):
    """A model's keyword arguments for a batch's images, such as `pixel_values`."""

    image_token_id: int | None = None
    """The token that stands for the images' features, which the engine never samples."""

    def to(self, device: "torch.device | str | None", non_blocking: bool = False) -> "MediaInputs":
        """Return the inputs as tensors on a device, as `Tensor.to` does for the batch's other values."""
        import torch

        moved = MediaInputs()
        moved.image_token_id = self.image_token_id
        for name, value in self.items():
            moved[name] = torch.as_tensor(value).to(device=device, non_blocking=non_blocking)
        return moved


def media_inputs(experiences: Sequence[Experience], pad_id: int | None, loaded: Any) -> MediaInputs:
    """Return the inputs for experiences of which some have images. `pad_id` is None if they are packed.

    `loaded` is the trainer's own transformers processor, or None.
    """
    processor = _processor_of([experience for experience in experiences if experience.media], loaded)
    if pad_id == processor.token_id:
        raise InputError(f"pad_id {pad_id} is the model's image token, so it would take padding for an image")
    inputs = MediaInputs(processor.inputs([experience.media for experience in experiences], _token_rows(experiences)))
    if pad_id is None and (names := [name for name in inputs if name.endswith(_UNPACKABLE)]):
        raise InputError(
            f"a batch with images cannot be packed for this model, which derives positions (M-RoPE) or attention from "
            f"{names[0]} as if each row were one sequence: use packed=False"
        )
    inputs.image_token_id = processor.token_id
    return inputs


def _token_rows(experiences: Sequence[Experience]) -> NDArray[np.int64]:
    """Return a row for each experience, also for a packed batch, so that each is checked against its own images."""
    tokens = [experience.tokens for experience in experiences]
    rows = np.full((len(tokens), max(map(len, tokens))), -1, np.int64)
    for row, ids in zip(rows, tokens, strict=True):
        row[: len(ids)] = ids
    return rows


def _processor_of(experiences: Sequence[Experience], loaded: Any) -> ImageProcessor:
    specs = [experience.processor or ProcessorSpec("") for experience in experiences]
    if loaded is not None:
        # The trainer's processor replaces the one that each names, and their settings still apply.
        specs = [ProcessorSpec("the given processor", None, spec.kwargs) for spec in specs]
    if other := next((spec for spec in specs if spec != specs[0]), None):
        raise InputError(f"one batch cannot have images for both {specs[0]} and {other}: collate them apart")
    if loaded is not None:
        return ImageProcessor(specs[0], loaded=loaded)
    if not specs[0].name:
        raise InputError("an experience has images and names no processor: pass the model's as `processor=`")
    return _load(msgspec.json.encode(specs[0]))


@lru_cache(4)
def _load(spec: bytes) -> ImageProcessor:
    """Load the processor that experiences name. It may run no code of its repository, since the name is data."""
    processor = ImageProcessor(msgspec.json.decode(spec, type=ProcessorSpec), trust_remote_code=False)
    try:
        _ = processor.token_id
    except InputError as error:
        remedy = "If the model is elsewhere on this machine, or has code of its own, pass its processor as `processor=`"
        raise InputError(f"{error}. {remedy}") from error
    return processor
