"""A vision model's processor: the tokens that stand for an image, and the pixel inputs that go with them.

The renderer, the engines and the trainer's collation all use this one class. It processes each image by itself, so an
image has the same tokens and pixels in whatever conversation or batch it is.
"""

import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollstream.config.engine import EngineConfig
from rollstream.errors import InputError, PermanentError, describe
from rollstream.util.loading import suggest
from rollstream.wire import Ids
from rollstream.wire.media import Media, ProcessorSpec, image

_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
"""The processors' outputs that have an entry for each token, which is 1 at an image's."""
_CACHED_EXPANSIONS = 4096
_CACHED_BYTES = 256 << 20
"""The most bytes of pixel inputs to keep, for a task's other samples and an episode's later turns."""


class Processed(NamedTuple):
    """The processor's output for one image."""

    ids: Ids
    """The tokens that its placeholder expands to, with any that mark its start, its end or its tiles."""
    inputs: dict[str, NDArray[Any]]
    """The model's inputs for it, such as `pixel_values`."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.inputs.values())


def processor_spec(config: EngineConfig) -> ProcessorSpec:
    """Return where a model's processor is: with its weights, or with the tokenizer if the engine loads none itself."""
    if config.kind in ("sim", "openai") or config.is_plugin:
        name, revision = config.tokenizer_source
    else:
        name, revision = config.model, config.args.get("revision")
    return ProcessorSpec(name or "", revision, config.processor_kwargs)


class ImageProcessor:
    """Wraps a Hugging Face processor, which is loaded on first use. Its methods block, and any thread may call them.

    Whatever needs the processor raises InputError if the model has none for images, or `spec.kwargs` do not fit it.
    """

    def __init__(self, spec: ProcessorSpec, trust_remote_code: bool = False, loaded: Any = None) -> None:
        """`loaded` is a transformers processor to use instead of the one that `spec` names."""
        self.spec, self._trust_remote_code, self._loaded = spec, trust_remote_code, loaded
        self._lock = threading.RLock()
        self._expansions: dict[str, str] = {}
        self._processed: dict[str, Processed] = {}
        self._processed_bytes = 0

    @classmethod
    def of(cls, config: EngineConfig) -> "ImageProcessor":
        return cls(processor_spec(config), bool(config.args.get("trust_remote_code")))

    @cached_property
    def _inner(self) -> Any:
        name, inner = self.spec.name or "the engine's model", self._loaded
        try:
            if inner is None and self.spec.name:
                from transformers import AutoProcessor

                trusted, revision = self._trust_remote_code, self.spec.revision
                inner = AutoProcessor.from_pretrained(name, trust_remote_code=trusted, revision=revision)
        except Exception as error:
            raise InputError(f"the image processor of {name} did not load: {describe(error).strip():.400}") from error
        if not hasattr(inner, "image_processor") or not getattr(inner, "image_token", None):
            raise InputError(f"{name} is a text model, and takes no images")
        known = inner.image_processor.valid_kwargs.__annotations__.keys() - {"return_tensors"}
        for key in self.spec.kwargs.keys() - known:
            raise InputError(f"engine.processor_kwargs: {name} has no setting {key!r}: {suggest(key, known)}")
        return inner

    @property
    def placeholder(self) -> str:
        """The token that the chat template writes for an image."""
        return str(self._inner.image_token)

    @cached_property
    def token_id(self) -> int:
        """The token whose embeddings the model replaces with an image's features. No reply may contain it."""
        tokenizer = self._inner.tokenizer
        return int(tokenizer.convert_tokens_to_ids(str(getattr(tokenizer, "image_token", None) or self.placeholder)))

    @cached_property
    def probe(self) -> Processed:
        """The output for a plain image, which proves that the processor works with its settings."""
        from PIL import Image

        return self.process(image(Image.new("RGB", (224, 224), "gray")))

    def process(self, media: Media) -> Processed:
        """Return the processor's output for an image. The arrays are shared, and must not be changed."""
        with self._lock:
            if not (processed := self._processed.pop(media.digest, None)):
                self._processed_bytes += (processed := self._process(media)).nbytes
            self._processed[media.digest] = processed
            while self._processed_bytes > _CACHED_BYTES:
                self._processed_bytes -= self._processed.pop(next(iter(self._processed))).nbytes
        return processed

    def _process(self, media: Media) -> Processed:
        inner, images = self._inner, [[media.to_pil()]]
        settings = {"add_special_tokens": False, "return_tensors": "np", **self.spec.kwargs}
        try:
            output = dict(inner(text=[self.placeholder], images=images, **settings))
        except Exception as error:
            raise InputError(f"the image processor of {self.spec.name} refuses {media}: {describe(error)}") from error
        ids = np.asarray(output.pop("input_ids")[0], np.int32)
        output.pop("attention_mask", None)
        if "cross_attention_mask" in output or self.token_id not in ids:
            raise InputError(f"{self.spec.name} does not put an image's features in place of tokens, as is needed")
        return Processed(ids, {name: np.asarray(value) for name, value in output.items()})

    def is_prepared(self, media: Sequence[Media]) -> bool:
        """Return whether `expansions` would return at once for these images."""
        return all(one.digest in self._expansions for one in media)

    def expansions(self, media: Sequence[Media]) -> list[str]:
        """Return the text that each image's placeholder expands to."""
        return [self._expansions.get(one.digest) or self._expansion(one) for one in media]

    def _expansion(self, media: Media) -> str:
        with self._lock:
            if known := self._expansions.get(media.digest):  # Another thread had the lock for the same image.
                return known
            ids = self._process(media).ids.tolist()  # A runner has no use for the pixels, and does not keep them.
            text: str = self._inner.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            if len(self._expansions) >= _CACHED_EXPANSIONS:
                del self._expansions[next(iter(self._expansions))]
            self._expansions[media.digest] = text
        return text

    def inputs(self, rows: Sequence[Sequence[Media]], input_ids: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Return the model's further arguments for a batch, given each row's images. With no image there are none.

        Raises PermanentError unless each row has exactly as many image tokens as its images expand to.
        """
        is_image, processed = input_ids == self.token_id, []
        for media, found in zip(rows, is_image.sum(-1), strict=True):
            processed += (own := list(map(self.process, media)))
            if found != (needed := sum(np.count_nonzero(one.ids == self.token_id) for one in own)):
                raise PermanentError(
                    f"a sequence has {found} image tokens, and {self.spec.name} expands its {len(media)} images to "
                    f"{needed}: a text may spell out {self.placeholder}, or another processor has rendered it"
                )
        return {
            name: is_image.astype(first.dtype) if name in _TOKEN_TYPES else _join([p.inputs[name] for p in processed])
            for name, first in (processed[0].inputs if processed else {}).items()
        }


def _join(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Concatenate arrays, with their other axes padded with zeros to the longest, as processors pad a batch."""
    shape = np.max([array.shape[1:] for array in arrays], 0).astype(int)
    joined, start = np.zeros((sum(map(len, arrays)), *shape), arrays[0].dtype), 0
    for array in arrays:
        joined[(slice(start, start + len(array)), *map(slice, array.shape[1:]))] = array
        start += len(array)
    return joined
