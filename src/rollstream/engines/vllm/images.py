"""Gives vLLM the images of a prompt whose placeholders are expanded already.

vLLM's own way is to expand a whole prompt, which may give other ids than ours. So it processes each image alone, and
the image is attached to the place in our ids that has the same expansion.
"""

import asyncio
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollstream.config.engine import EngineConfig
from rollstream.errors import InputError, PermanentError, RollstreamError, describe
from rollstream.rendering.images import ImageProcessor
from rollstream.wire import Ids
from rollstream.wire.media import Media, image

_PIXEL_ROUNDING = 0.02
"""The most by which a 16-bit type may change a normalised pixel, absolutely and as a share of its value."""


class _Rendered(NamedTuple):
    """vLLM's output for one image."""

    ids: Ids
    """The tokens that vLLM expands the placeholder to."""
    placeholder: Any
    """The `PlaceholderRange` of `ids`, with an offset that means nothing."""
    inputs: Any
    """The model's inputs, as a `MultiModalKwargsItem`."""
    key: str
    """The image's name in vLLM's prefix cache and encoder cache."""


def image_obstacle(settings: Any, config: EngineConfig) -> str | None:
    """Return the reason why a vLLM of these settings cannot take images, or None."""
    model = settings.model_config
    if not model.is_multimodal_model:
        return f"{config.model} is a text model, and takes no images"
    if model.skip_tokenizer_init:
        return "take skip_tokenizer_init out of engine.args"
    if not model.multimodal_config.get_limit_per_prompt("image"):
        return "`limit_mm_per_prompt` or `language_model_only` in engine.args allows no image"
    if (config.args.get("mm_processor_kwargs") or config.processor_kwargs) != config.processor_kwargs:
        return "move engine.args.mm_processor_kwargs to engine.processor_kwargs, which the trainer applies too"
    if model.is_mm_prefix_lm and settings.device_config.device_type == "cpu":
        return "an image's tokens attend in both directions in this model, and vLLM's CPU build would make them causal"
    if settings.speculative_config:
        return "with engine.args.speculative_config, vLLM cannot keep the image token from being sampled"
    return None


class Images:
    """Builds the prompts of a running `AsyncLLM` that takes images."""

    def __init__(self, llm: Any, processor: ImageProcessor) -> None:
        self._llm, self._tokenizer, self.token_id = llm, llm.get_tokenizer(), processor.token_id
        self._placeholder = int(self._tokenizer.convert_tokens_to_ids(processor.placeholder))
        processing: Any = llm.renderer.get_mm_processor().info
        self._limit = processing.allowed_mm_limits["image"]

    @classmethod
    async def open(cls, llm: Any, config: EngineConfig) -> "Images":
        """Raises InputError unless vLLM gives a test image the tokens and the pixels that the trainer will."""
        if obstacle := image_obstacle(llm.vllm_config, config):
            raise InputError(obstacle)
        processor = ImageProcessor.of(config)
        sample = await asyncio.to_thread(_test_image)
        ours = await asyncio.to_thread(processor.process, sample)
        try:
            images = cls(llm, processor)
            await images.prompt(ours.ids, [sample])
            theirs = (await images._render(sample)).inputs.get_data()
        except Exception as error:
            cause = error if isinstance(error, RollstreamError) else describe(error)
            raise InputError(f"vLLM fails on a test image: {cause}") from error
        if processor.token_id >= llm.model_config.get_vocab_size():
            raise InputError(f"the image token of {config.model} is outside its vocabulary")
        is_image = ours.ids == processor.token_id
        if any((types != is_image).any() for name, types in ours.inputs.items() if name.endswith("token_type_ids")):
            raise InputError(f"{config.model} attends in both directions beyond its images, which is not supported")
        for name in sorted(ours.inputs.keys() & theirs.keys()):
            if _differ(ours.inputs[name], theirs[name]):
                raise InputError(
                    f"vLLM makes other {name} of a test image than the trainer would: take out any of engine.args that "
                    "change how images are processed"
                )
        return images

    async def prompt(self, ids: Ids, media: Sequence[Media]) -> Any:
        """Return vLLM's input for exactly these ids. Raises PermanentError unless their image tokens fit the images."""
        from vllm.inputs import mm_input, tokens_input
        from vllm.multimodal.inputs import MultiModalKwargsItems

        if len(media) > self._limit:
            raise PermanentError(
                f"a sequence has {len(media)} images, and vLLM takes {self._limit}, by the model's own limit or by "
                "engine.args.limit_mm_per_prompt"
            )
        rendered = [await self._render(one) for one in media]
        offsets = find_expansions(ids, [each.ids for each in rendered], self.token_id)
        if not rendered:
            return tokens_input(ids.tolist())
        places = [dataclasses.replace(each.placeholder, offset=at) for each, at in zip(rendered, offsets, strict=True)]
        inputs = MultiModalKwargsItems({"image": [each.inputs for each in rendered]})
        return mm_input(ids.tolist(), inputs, {"image": [each.key for each in rendered]}, {"image": places})

    async def _render(self, media: Media) -> _Rendered:
        """Run vLLM's processor on an image, which it does on a thread of its own."""
        from vllm.inputs import TokensPrompt

        try:
            prompt = TokensPrompt(
                prompt_token_ids=[self._placeholder],
                multi_modal_data={"image": [await asyncio.to_thread(media.to_pil)]},
                multi_modal_uuids={"image": [media.digest]},
            )
            # vLLM's usual cache leaves out the pixels that it has rendered before, and trusts that the core has them.
            # That is false after a request that was cancelled or refused in between. This one always gives them.
            (result,) = await self._llm.renderer.render_cmpl_async([prompt], skip_mm_cache=True)
        except Exception as error:
            raise PermanentError(f"vLLM's image processor refuses {media}: {describe(error)}") from error
        return self._read(result)

    def _read(self, result: Any) -> _Rendered:
        (place,) = result["mm_placeholders"]["image"]
        ids = result["prompt_token_ids"][place.offset : place.offset + place.length]
        # Gemma 3 puts line breaks around an image, which the tokenizer merges with those of the text beside it.
        marks = {token for token in set(ids) if token == self.token_id or self._tokenizer.decode([token]).strip()}
        first, last = np.flatnonzero(np.isin(ids, list(marks)))[[0, -1]].tolist()
        is_embed = None if place.is_embed is None else place.is_embed[first : last + 1]
        place = dataclasses.replace(place, length=last + 1 - first, is_embed=is_embed)
        inputs, key = result["mm_kwargs"]["image"][0], result["mm_hashes"]["image"][0]
        return _Rendered(np.array(ids[first : last + 1], np.int32), place, inputs, key)


def find_expansions(prompt: Ids, expansions: Sequence[Ids], token_id: int) -> list[int]:
    """Return where each expansion starts in a prompt. Raises PermanentError unless they hold all its image tokens."""
    places = np.flatnonzero(prompt == token_id)
    within = [np.flatnonzero(expansion == token_id) for expansion in expansions]
    if len(places) != (needed := sum(map(len, within))):
        raise PermanentError(
            f"a sequence has {len(places)} image tokens, and vLLM expands its {len(expansions)} images to {needed}: a "
            "text may spell out the image token, or another processor has rendered it"
        )
    offsets, used, end = [], 0, 0
    for number, (expansion, own) in enumerate(zip(expansions, within, strict=True), 1):
        start = int(places[used] - own[0])
        if start < end or not np.array_equal(prompt[start : start + len(expansion)], expansion):
            raise PermanentError(f"vLLM expands image {number} of a sequence to other tokens than the sequence has")
        offsets.append(start)
        used, end = used + len(own), start + len(expansion)
    return offsets


def _test_image() -> Media:
    """Return an image of coloured blocks that is not square, so that another crop, size or scale changes its values."""
    from PIL import Image

    blocks = np.random.default_rng(0).integers(0, 256, (3, 5, 3), np.uint8)
    return image(Image.fromarray(blocks.repeat(64, 0).repeat(64, 1)))


def _differ(ours: Any, theirs: Any) -> bool:
    """Return whether an array and a tensor of one size hold other values. vLLM may lay them out in another order."""
    if not hasattr(theirs, "numel") or theirs.numel() != ours.size:
        return False
    values = np.sort(theirs.float().cpu().numpy(), None)
    return not np.allclose(np.sort(ours.astype(np.float32), None), values, _PIXEL_ROUNDING, _PIXEL_ROUNDING)
