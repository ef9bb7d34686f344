"""The forward pass that an engine's logprobs are compared with.

It runs on the CPU, so that the engine has its GPU to itself. The weights are held in the engine's dtype, and each layer
is converted to float32 only while it runs, so the pass needs little more memory than one copy of them.
"""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig
from transformers.utils import logging as transformers_logging

from rollstream.config.engine import EngineConfig
from rollstream.engines.transformers.vision import RopeDeltas
from rollstream.rendering.images import ImageProcessor
from rollstream.weights.architecture import MODEL_BUILD_LOCK, loading_options, model_classes
from rollstream.wire import Experience, Floats

_ROUNDING_FACTOR = 3
"""The tolerance as a multiple of the simulated rounding error, which is about that of a real pass in the dtype."""
_LEAST_TOLERANCE = {"bfloat16": 0.02, "float16": 0.005}
_LEAST_FLOAT32_TOLERANCE = 0.002


def load_model(config: EngineConfig, dtype: str | None, images: bool = False) -> Any:
    """Load the engine's model on the CPU, in `dtype` or else in its checkpoint's. `images` adds its vision tower."""
    transformers_logging.disable_progress_bar()
    options, overrides = loading_options(config.args), config.args.get("hf_overrides") or {}
    hf_config = AutoConfig.from_pretrained(config.model, **options, **overrides)
    with MODEL_BUILD_LOCK:
        model = model_classes(hf_config)[-1 if images else 0].from_pretrained(
            config.model, config=hf_config, dtype=dtype or "auto", attn_implementation="eager", **options
        )
    return model.eval().requires_grad_(False)


def logprobs_of(
    model: Any,
    experiences: Sequence[Experience],
    processor: ImageProcessor | None = None,
    rounded_to: str | None = None,
) -> Floats:
    """Return the logprobs of the experiences' responses, joined, by a pass in float32 with no cache.

    `processor` is that of an engine that takes images. With `rounded_to`, every module's output is rounded to that
    dtype. A real 16-bit pass is very slow on most CPUs.
    """
    # An image may take thousands of tokens, to which no other row should be padded.
    batches = [[each for each in experiences if not each.media], *([each] for each in experiences if each.media)]
    found: dict[int, Floats] = {}
    with torch.no_grad(), _in_float32(model), _rounding(model, rounded_to):
        for batch in filter(None, batches):
            found |= dict(zip(map(id, batch), _batch_logprobs(model, batch, processor), strict=True))
    return np.concatenate([found[id(each)] for each in experiences])


def _batch_logprobs(model: Any, batch: Sequence[Experience], processor: ImageProcessor | None) -> Iterator[Floats]:
    # Padding on the right needs no mask, since no token attends to a later one.
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each.tokens).long() for each in batch], batch_first=True)
    inputs: dict[str, Any] = {}
    if processor and batch[0].media:
        inputs = {name: torch.tensor(array) for name, array in processor.inputs([batch[0].media], ids.numpy()).items()}
        if "logits_to_keep" in inspect.signature(model.forward).parameters:
            inputs["logits_to_keep"] = len(batch[0].response_ids) + 1
    logits = model(input_ids=ids, use_cache=False, **inputs).logits
    RopeDeltas(model).take()
    if processor:
        logits[..., processor.token_id : processor.token_id + 1] = -torch.inf
    skipped = ids.shape[1] - logits.shape[1]
    for row, each in enumerate(batch):
        start, end = each.prompt_length, len(each.tokens)
        scaled = logits[row, start - 1 - skipped : end - 1 - skipped].float() / each.sampling.temperature
        yield scaled.log_softmax(-1).gather(-1, ids[row, start:end, None])[:, 0].numpy()


def tolerance_of(
    model: Any, experiences: Sequence[Experience], processor: ImageProcessor | None, exact: Floats, dtype: str
) -> float:
    """Return the mean gap from the `exact` logprobs that rounding explains, for this model in this dtype."""
    if dtype not in _LEAST_TOLERANCE:
        return _LEAST_FLOAT32_TOLERANCE
    rounded = logprobs_of(model, experiences, processor, dtype)
    return _LEAST_TOLERANCE[dtype] + _ROUNDING_FACTOR * max(mean_gaps(experiences, rounded, exact))


def mean_gaps(experiences: Sequence[Experience], first: Floats, second: Floats) -> list[float]:
    """Return the mean gap after text, and then any after images, so that the first cannot dilute the second."""
    has_image = np.concatenate([np.full(len(each.response_ids), bool(each.media)) for each in experiences])
    gaps = np.nan_to_num(np.abs(first - second), nan=np.inf, posinf=np.inf)
    return [float(gaps[has_image == wanted].mean()) for wanted in np.unique(has_image)]


@contextmanager
def _in_float32(model: Any) -> Iterator[None]:
    """Give each layer float32 weights while it runs, and the rest of the model throughout."""
    narrow: dict[Any, Any] = {}

    def widen(parameters: Iterable[Any]) -> None:
        for parameter in parameters:
            if parameter.is_floating_point() and parameter not in narrow:
                narrow[parameter], parameter.data = parameter.data, parameter.data.float()

    def restore(parameters: Iterable[Any]) -> None:
        for parameter in parameters:
            parameter.data = narrow.pop(parameter, parameter.data)

    layers = list(_layers(model))
    within_layers = {parameter for layer in layers for parameter in layer.parameters()}
    with ExitStack() as exits:
        exits.callback(lambda: restore(list(narrow)))
        widen(parameter for parameter in model.parameters() if parameter not in within_layers)
        for layer in layers:
            exits.enter_context(layer.register_forward_pre_hook(lambda layer, _: widen(layer.parameters())))
            exits.enter_context(layer.register_forward_hook(lambda layer, *_: restore(layer.parameters())))
        yield


def _layers(module: Any) -> Iterator[Any]:
    """Yield the members of a model's outermost lists of modules."""
    for child in module.children():
        yield from child if isinstance(child, torch.nn.ModuleList) else _layers(child)


@contextmanager
def _rounding(model: Any, dtype: str | None) -> Iterator[None]:
    def rounded(output: Any) -> Any:
        if type(output) is tuple:
            return tuple(map(rounded, output))
        is_float = isinstance(output, torch.Tensor) and output.is_floating_point()
        return output.to(getattr(torch, str(dtype))).to(output.dtype) if is_float else output

    with ExitStack() as exits:
        for module in model.modules() if dtype else ():
            exits.enter_context(module.register_forward_hook(lambda _, __, output: rounded(output)))
        yield
