"""Continuous batching over a transformers model. Nothing here does I/O or starts a thread: the caller calls `step`."""

import inspect
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from rollstream.engines.transformers.adapters import Adapter
from rollstream.engines.transformers.cache import SharedLayer, padding_mask
from rollstream.engines.transformers.generation import Generation
from rollstream.engines.transformers.routes import RouteRecorder
from rollstream.engines.transformers.vision import RopeDeltas, image_inputs
from rollstream.errors import PermanentError, RollstreamError, describe
from rollstream.rendering.images import ImageProcessor
from rollstream.wire import Ids
from rollstream.wire.media import Media
from rollstream.wire.tokens import Scores

_PREFILL_TOKENS = 2048
"""The approximate limit on the prompt tokens that one step prefills, so that aborts and weight updates wait little."""


@dataclass(frozen=True)
class Policy:
    """A version: the model's weights, with an adapter if the run publishes those."""

    version: int = 0
    adapter: Adapter | None = None

    def applied(self) -> AbstractContextManager[None]:
        return self.adapter.applied() if self.adapter else nullcontext()


class _DecodeBatch:
    """Generations that share a policy and a cache, and so a forward pass, with one row each."""

    def __init__(self, policy: Policy, cache: Any, generations: list[Generation]) -> None:
        self.policy, self.cache, self.generations = policy, cache, generations

    def drop_ended(self) -> None:
        alive = [row for row, generation in enumerate(self.generations) if generation.live]
        if len(alive) == len(self.generations):
            return
        # The last rows fill the gaps, so that the others stay where they are.
        staying, last = set(alive), [row for row in alive if row >= len(alive)]
        order = [row if row in staying else last.pop() for row in range(len(alive))]
        self.generations = [self.generations[row] for row in order]
        if order and isinstance(self.cache.layers[0], SharedLayer):
            width = max(len(generation.tokens) for generation in self.generations) - 1
            for layer in self.cache.layers:
                layer.keep(order, width)
        elif order:
            self.cache.reorder_cache(torch.tensor(order))


class Batcher:
    """Admits, prefills and decodes generations, one token per `step`.

    With plain attention, all running generations of a policy form one batch. With a model that keeps other state, only
    the generations of one prompt can share a batch.
    """

    def __init__(
        self, model: Any, max_batch: int, processor: ImageProcessor | None, recorder: RouteRecorder | None = None
    ) -> None:
        """Without a `processor`, the model is given no images, and its image token is like any other."""
        self._model, self._max_batch, self._processor, self._recorder = model, max_batch, processor, recorder
        self._rope_deltas = RopeDeltas(model)
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")
        self._last_logits_only = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        kinds = {type(layer) for layer in DynamicCache(config=model.config).layers}
        self._plain_attention = kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
        self._waiting: deque[Generation] = deque()
        self._batches: list[_DecodeBatch] = []
        self.policy = Policy()
        """What generations are prefilled with. Each keeps its policy until it ends or is preempted."""

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._batches)

    @torch.inference_mode()
    def step(self, arrivals: Sequence[Generation]) -> list[Generation]:
        """Sample a token for each running generation and each that can be admitted. Returns those generations."""
        self._waiting.extend(arrivals)
        self._drop_ended()
        advanced = [generation for batch in self._batches for generation in self._decode(batch)]
        self._drop_ended()
        for generations in self._admit():
            self._prefill(generations)
            advanced += generations
        return advanced

    def preempt_all(self) -> None:
        """Drop the caches and requeue the running generations, which a later step will prefill again."""
        self._waiting.extendleft(generation for batch in self._batches for generation in batch.generations)
        self._batches = []

    @torch.inference_mode()
    def score(self, tokens: Ids, top_logprobs: int = 0, media: Sequence[Media] = ()) -> Scores:
        with self._whole_sequence(tokens.tolist(), media) as inputs, self.policy.applied():
            logits = self._model(**inputs, use_cache=False).logits[0, :-1]
        found = []
        # The logits are converted in pieces, since a long sequence's take gigabytes in float32.
        for piece, wanted in zip(logits.split(256), inputs["input_ids"][0, 1:, None].split(256), strict=True):
            logprobs = piece.float().log_softmax(-1)
            top = logprobs.topk(top_logprobs)
            found.append((logprobs.gather(-1, wanted)[:, 0], top.indices.int(), top.values))
        return Scores(*(torch.cat(pieces).cpu().numpy() for pieces in zip(*found, strict=True)))

    @contextmanager
    def _whole_sequence(self, tokens: list[int], media: Sequence[Media]) -> Iterator[dict[str, Tensor]]:
        """Give the inputs for a forward pass from a sequence's start. If it has images, a failure is the request's.

        The pixels are processed here and not kept, since those of a long queue of requests would take gigabytes.
        """
        self._rope_deltas.take()
        if media and not self._processor:
            raise PermanentError("this engine takes no images")
        try:
            images = image_inputs(self._processor, self._model, tokens, media) if self._processor else {}
            yield {"input_ids": self._tensor([tokens]), **images}
        except Exception as error:
            if isinstance(error, PermanentError) or not media:
                raise
            # Memory may be free again by the next attempt.
            kind = RollstreamError if isinstance(error, torch.OutOfMemoryError | MemoryError) else PermanentError
            raise kind(f"the model cannot read the request's images: {describe(error)}") from error

    def _drop_ended(self) -> None:
        for batch in self._batches:
            batch.drop_ended()
        self._batches = [batch for batch in self._batches if batch.generations]

    def _admit(self) -> list[list[Generation]]:
        """Take the waiting generations that fit, grouped by prompt and images, so that samples share one prefill."""
        free_rows, budget = self._max_batch - sum(len(batch.generations) for batch in self._batches), _PREFILL_TOKENS
        by_prompt: dict[tuple[tuple[int, ...], tuple[Media, ...]], list[Generation]] = {}
        while self._waiting and free_rows:
            key = tuple(self._waiting[0].tokens), tuple(self._waiting[0].request.media)
            if key not in by_prompt and budget <= 0:
                break
            if (generation := self._waiting.popleft()).live:
                free_rows, budget = free_rows - 1, budget - (0 if key in by_prompt else len(generation.tokens))
                by_prompt.setdefault(key, []).append(generation)
        return list(by_prompt.values())

    def _prefill(self, generations: list[Generation]) -> None:
        """Run the prompt that these generations share, sample a token for each, and add the unfinished to a batch."""
        # A shared cache keeps every position even of a sliding window, which the model's mask then applies.
        cache = DynamicCache() if self._plain_attention else DynamicCache(config=self._model.config)
        try:
            with self._whole_sequence(generations[0].tokens, generations[0].request.media) as inputs:
                ((logits, routes),) = self._forward(self.policy, cache, **inputs)
        except RollstreamError as error:
            for generation in generations:
                generation.outcome = type(error)(str(error))
            return
        rope_delta = self._rope_deltas.take()
        for generation in generations:
            generation.rope_delta = rope_delta
            generation.extend(logits, self.policy.version, routes)
        if not (generations := [generation for generation in generations if generation.live]):
            return
        if not self._plain_attention:
            cache.reorder_cache(torch.zeros(len(generations), dtype=torch.long))
            self._batches.append(_DecodeBatch(self.policy, cache, generations))
            return
        if not self._batches or self._batches[-1].policy is not self.policy:
            empty = Cache(layers=[SharedLayer(layer) for layer in cache.layers])
            self._batches.append(_DecodeBatch(self.policy, empty, []))
        for shared, layer in zip(self._batches[-1].cache.layers, cache.layers, strict=True):
            shared.add(layer, len(generations))
        self._batches[-1].generations += generations

    def _decode(self, batch: _DecodeBatch) -> list[Generation]:
        inputs = {"input_ids": self._tensor([generation.tokens[-1:] for generation in batch.generations])}
        if self._plain_attention:
            inputs["attention_mask"] = padding_mask(self._tensor([len(each.tokens) for each in batch.generations]))
        if self._plain_attention or self._rope_deltas:
            positions = [[len(each.tokens) - 1 + each.rope_delta] for each in batch.generations]
            inputs["position_ids"] = self._tensor(positions)
        rows = self._forward(batch.policy, batch.cache, **inputs)
        for generation, (logits, routes) in zip(batch.generations, rows, strict=True):
            generation.extend(logits, batch.policy.version, routes)
        return batch.generations

    def _forward(self, policy: Policy, cache: Any, **inputs: Tensor) -> list[tuple[Tensor, Any]]:
        """Return for each row the logits to sample its next token from, and its tokens' routes or None."""
        with policy.applied(), self._recorder.recording() if self._recorder else nullcontext():
            output = self._model(**inputs, **self._last_logits_only, **{self._cache_name: cache}, use_cache=True)
        logits = output.logits[:, -1]
        if self._processor:
            # A sampled image token would have no image, and the trainer's forward pass would fail on it.
            logits[:, self._processor.token_id : self._processor.token_id + 1] = -torch.inf
        routes = self._recorder.take(len(logits)) if self._recorder else [None] * len(logits)
        return list(zip(logits, routes, strict=True))

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, device=self._model.device)
