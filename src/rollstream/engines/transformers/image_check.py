"""The check that the engine samples after an image what a trainer's forward pass gives.

A family of models may derive its positions or its attention from an image in a way that batched decoding does not know.
"""

from typing import Any

import numpy as np
import torch

from rollstream.engines.protocol import Request
from rollstream.engines.transformers.batch import Batcher
from rollstream.engines.transformers.generation import Generation
from rollstream.engines.transformers.vision import image_inputs
from rollstream.errors import InputError, describe
from rollstream.rendering.images import ImageProcessor
from rollstream.rendering.tokenizer import Tokenizer
from rollstream.wire import Sampling
from rollstream.wire.experience import TOP_IDS, TOP_LOGPROBS
from rollstream.wire.media import image

TESTED_FAMILIES = {"gemma3", "idefics3", "llava", "qwen2_5_vl", "qwen2_vl", "qwen3_5", "qwen3_vl", "smolvlm"}
"""The model types that the tests cover. They are spared the check, whose two passes over an image are slow on a CPU."""
_SAMPLING = Sampling(8, temperature=0, ignore_eos=True, top_logprobs=4)
_TOLERANCE, _TOLERANCE_16_BIT = 1e-3, 0.15
"""The mean gap between logprobs that rounding explains."""


def check_family(model: Any, processor: ImageProcessor, tokenizer: Tokenizer) -> None:
    """Raise InputError unless a reply to an image has the logprobs of a plain forward pass."""
    if (family := model.config.model_type) in TESTED_FAMILIES:
        return
    refusal = f"models of the type {family!r} cannot take images here"
    try:
        gap = _mean_gap(model, processor, tokenizer)
    except Exception as error:
        raise InputError(f"{refusal}: a trial with an image failed: {describe(error):.400}") from error
    if not gap <= (_TOLERANCE if model.dtype == torch.float32 else _TOLERANCE_16_BIT):
        raise InputError(f"{refusal}: after an image, the sampled logprobs are {gap:.2g} from those of a forward pass")


@torch.inference_mode()
def _mean_gap(model: Any, processor: ImageProcessor, tokenizer: Tokenizer) -> float:
    from PIL import Image

    media = (image(Image.radial_gradient("L")),)
    text = tokenizer.encode("Describe this picture.")
    prompt = np.array([*text, *processor.process(media[0]).ids, *text], np.int32)
    # The longer request makes the image's row a padded one, and is prefilled after it.
    requests = Request(prompt, _SAMPLING, 0, media=media), Request(np.resize(text, len(prompt) + 4), _SAMPLING, 0)
    generations = [Generation(request, tokenizer, (), None) for request in requests]
    batcher = Batcher(model, 2, processor)
    batcher.step(generations)
    while batcher.busy:
        batcher.step([])
    if isinstance(outcome := generations[0].outcome, Exception):
        raise outcome
    tokens, arrays = generations[0].tokens, generations[0].since(0).arrays
    inputs = image_inputs(processor, model, tokens, media)
    output = model(input_ids=torch.tensor([tokens], device=model.device), **inputs, use_cache=False)
    logits = output.logits[0, len(prompt) - 1 : -1].float().cpu()
    logits[:, processor.token_id : processor.token_id + 1] = -torch.inf
    expected = np.take_along_axis(logits.log_softmax(-1).numpy(), arrays[TOP_IDS], -1)
    return float(np.abs(expected - arrays[TOP_LOGPROBS]).mean())
