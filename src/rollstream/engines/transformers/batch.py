"""Continuous batching over a transformers model: no I/O and no thread, only `step`."""

import inspect
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from rollstream.engines.protocol import Completion, Request
from rollstream.engines.transformers.cache import SharedLayer, padding_mask
from rollstream.errors import RollstreamError
from rollstream.wire import Floats, Ids, Sampling, Span

_PREFILL_TOKENS = 2048
"""About how many prompt tokens one step reads, so that aborts and weights never wait long."""


class Generation:
    """A request and what has been sampled for it."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens: list[int] = request.prompt.tolist()
        self.logprobs: list[float] = []
        self.spans: list[Span] = []
        self.generator: torch.Generator | None = None
        self.outcome: Completion | Exception | None = None
        self.aborted = False

    @property
    def live(self) -> bool:
        return self.outcome is None and not self.aborted

    def extend(self, logits: Tensor, version: int, stop_ids: Collection[int]) -> None:
        sampling, done = self.request.sampling, len(self.logprobs)
        self.generator = self.generator or torch.Generator(logits.device).manual_seed(self.request.seed)
        token, logprob = sample(logits, sampling, self.generator)
        if not np.isfinite(logprob):
            self.outcome = RollstreamError(f"version {version} of the weights gives logits that are not numbers")
            return
        self.tokens.append(token)
        self.logprobs.append(logprob)
        start = self.spans.pop()[0] if self.spans and self.spans[-1][2] == version else done
        self.spans.append((start, done + 1, version))
        stopped = token in stop_ids and not sampling.ignore_eos
        if stopped or done + 1 == sampling.max_tokens:
            ids, logprobs = np.array(self.tokens[-done - 1 :], np.int32), np.array(self.logprobs, np.float32)
            self.outcome = Completion(ids, logprobs, "stop" if stopped else "length", self.spans)


def sample(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> tuple[int, float]:
    logits = logits.float()
    if sampling.temperature == 0:
        token = int(logits.argmax())
        return token, float(logits.log_softmax(-1)[token])
    logits = (logits - logits.max()) / max(sampling.temperature, 1e-6)
    if 0 < sampling.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[-1], -torch.inf)
    if sampling.top_p < 1:
        ordered, order = logits.softmax(-1).sort(descending=True)
        logits = logits.index_fill(0, order[ordered.cumsum(-1) - ordered >= sampling.top_p], -torch.inf)
    logprobs = logits.log_softmax(-1)
    # A race of exponentials: unlike a cumulative sum, it is hardly ever swayed by the rounding that a batch brings.
    noise = -torch.rand(len(logits), generator=generator, dtype=torch.float64, device=logits.device).log()
    token = int((logprobs.exp() / noise).argmax())
    return token, float(logprobs[token])


class _Cohort:
    """Replies that share a cache and so a forward pass, a row each."""

    def __init__(self, cache: Any, replies: list[Generation]) -> None:
        self.cache, self.replies = cache, replies

    def drop_ended(self) -> None:
        alive = [row for row, reply in enumerate(self.replies) if reply.live]
        if len(alive) == len(self.replies):
            return
        # The last rows fill the gaps, so that the others stay where they are.
        staying, last = set(alive), [row for row in alive if row >= len(alive)]
        order = [row if row in staying else last.pop() for row in range(len(alive))]
        self.replies = [self.replies[row] for row in order]
        if order and isinstance(self.cache.layers[0], SharedLayer):
            width = max(len(reply.tokens) for reply in self.replies) - 1
            for layer in self.cache.layers:
                layer.keep(order, width)
        elif order:
            self.cache.reorder_cache(torch.tensor(order))


class Batcher:
    """With plain attention, all replies form one cohort. With other state, only those of one prompt can."""

    def __init__(self, model: Any, stop_ids: Collection[int], max_batch: int) -> None:
        self._model, self._stop_ids, self._max_batch = model, stop_ids, max_batch
        takes = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in ("cache", "cache_params") if name in takes), "past_key_values")
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        kinds = {type(layer) for layer in DynamicCache(config=model.config).layers}
        self._plain = kinds <= {DynamicLayer, DynamicSlidingWindowLayer}
        self._waiting: deque[Generation] = deque()
        self._cohorts: list[_Cohort] = []
        self.version = 0

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._cohorts)

    @torch.inference_mode()
    def step(self, arrivals: Sequence[Generation]) -> list[Generation]:
        """Sample a token for each running reply and each that there is room for. Returns those that ended."""
        self._waiting.extend(arrivals)
        self._drop_ended()
        touched = [reply for cohort in self._cohorts for reply in self._decode(cohort)]
        self._drop_ended()
        for replies in self._admit():
            self._prefill(replies)
            touched += replies
        return [reply for reply in touched if reply.outcome is not None]

    def forget_cache(self) -> None:
        """Running replies will be read again from their start, by whatever weights the model has then."""
        self._waiting.extendleft(reply for cohort in self._cohorts for reply in cohort.replies)
        self._cohorts = []

    @torch.inference_mode()
    def score(self, tokens: Ids) -> Floats:
        ids = self._tensor(tokens.tolist())
        logits = self._model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        # In pieces, since a long sequence's logits in float32 take gigabytes.
        pieces = zip(logits.split(256), ids[1:, None].split(256), strict=True)
        found = torch.cat([piece.float().log_softmax(-1).gather(-1, wanted) for piece, wanted in pieces])
        return np.asarray(found[:, 0].cpu().numpy(), np.float32)

    def _drop_ended(self) -> None:
        for cohort in self._cohorts:
            cohort.drop_ended()
        self._cohorts = [cohort for cohort in self._cohorts if cohort.replies]

    def _admit(self) -> list[list[Generation]]:
        """Those next in line, by prompt, so that the samples of a task read theirs once."""
        room, budget = self._max_batch - sum(len(cohort.replies) for cohort in self._cohorts), _PREFILL_TOKENS
        alike: dict[tuple[int, ...], list[Generation]] = {}
        while self._waiting and room:
            key = tuple(self._waiting[0].tokens)
            if key not in alike and budget <= 0:
                break
            if (reply := self._waiting.popleft()).live:
                room, budget = room - 1, budget - (0 if key in alike else len(key))
                alike.setdefault(key, []).append(reply)
        return list(alike.values())

    def _prefill(self, replies: list[Generation]) -> None:
        # A shared cache keeps every position even of a sliding window, which the model's mask then applies.
        cache = DynamicCache() if self._plain else DynamicCache(config=self._model.config)
        logits = self._forward(cache, input_ids=self._tensor([replies[0].tokens]))[0]
        for reply in replies:
            reply.extend(logits, self.version, self._stop_ids)
        if not (replies := [reply for reply in replies if reply.live]):
            return
        if not self._plain:
            cache.reorder_cache(torch.zeros(len(replies), dtype=torch.long))
            self._cohorts.append(_Cohort(cache, replies))
            return
        self._cohorts = self._cohorts or [_Cohort(Cache(layers=[SharedLayer(layer) for layer in cache.layers]), [])]
        for shared, layer in zip(self._cohorts[0].cache.layers, cache.layers, strict=True):
            shared.add(layer, len(replies))
        self._cohorts[0].replies += replies

    def _decode(self, cohort: _Cohort) -> list[Generation]:
        inputs = {"input_ids": self._tensor([reply.tokens[-1:] for reply in cohort.replies])}
        if self._plain:
            lengths = self._tensor([len(reply.tokens) for reply in cohort.replies])
            inputs |= {"attention_mask": padding_mask(lengths), "position_ids": lengths[:, None] - 1}
        for reply, logits in zip(cohort.replies, self._forward(cohort.cache, **inputs), strict=True):
            reply.extend(logits, self.version, self._stop_ids)
        return cohort.replies

    def _forward(self, cache: Any, **inputs: Tensor) -> Any:
        return self._model(**inputs, **self._last_only, **{self._cache_name: cache}, use_cache=True).logits[:, -1]

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, device=self._model.device)
