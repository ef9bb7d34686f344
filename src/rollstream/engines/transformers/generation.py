"""One request in the transformers engine: how its next token is sampled, and where its reply ends."""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollstream.engines.common import stop_ids_of
from rollstream.engines.constraints import Matcher
from rollstream.engines.protocol import Request
from rollstream.errors import RollstreamError
from rollstream.rendering.stops import completes_stop
from rollstream.rendering.tokenizer import Tokenizer
from rollstream.wire import Sampling, Span
from rollstream.wire.experience import ROUTED_EXPERTS, TOP_IDS, TOP_LOGPROBS
from rollstream.wire.tokens import Tokens


class Generation:
    """A request and what has been sampled for it."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer, end_ids: Collection[int], matcher: Matcher | None
    ) -> None:
        """`end_ids` are the model's own end tokens, and `matcher` is that of the request's constraint."""
        self.request, self._tokenizer, self._matcher = request, tokenizer, matcher
        self._stop_ids = () if request.sampling.ignore_eos else {*end_ids, *stop_ids_of(request)}
        self.tokens: list[int] = request.prompt.tolist()
        """The prompt and the reply so far."""
        self.reply: list[int] = []
        self._logprobs: list[float] = []
        self._likeliest: list[tuple[list[int], list[float]]] = []
        self._routes: list[NDArray[Any]] = []
        """For each token of the reply, the routes of the tokens that the model first read to sample it."""
        self._spans: list[Span] = []
        self.rope_delta = 0
        """What to add to a sampled token's index to get its position. Only images under M-RoPE make it other than 0."""
        self._generator: torch.Generator | None = None
        self._seen: Tensor | None = None
        self.outcome: Tokens | Exception | None = None
        self.aborted = False

    @property
    def live(self) -> bool:
        return self.outcome is None and not self.aborted

    def extend(self, logits: Tensor, version: int, routes: NDArray[Any] | None = None) -> None:
        """Sample one more token from `logits`, and set `outcome` if the reply has ended or failed.

        `routes` are those of the tokens that the forward pass read, if the engine records them.
        """
        sampling, done = self.request.sampling, len(self.reply)
        try:
            token, logprob = self._sample(logits.float(), version)
        except RollstreamError as error:
            self.outcome = error
            return
        self.tokens.append(token)
        self.reply.append(token)
        self._logprobs.append(logprob)
        if routes is not None:
            # A prefill after a preemption reads earlier tokens again. They keep the routes that they were sampled with.
            self._routes.append(routes[-1 if done else self.request.input_start :].copy())
        start = self._spans.pop()[0] if self._spans and self._spans[-1][2] == version else done
        self._spans.append((start, done + 1, version))
        if token in self._stop_ids or (sampling.stop and completes_stop(self._tokenizer, self.reply, sampling.stop)):
            self.outcome = self.since(0, "stop")
        elif done + 1 == sampling.max_tokens:
            self.outcome = self.since(0, "length")

    def since(self, first: int, finish_reason: str = "") -> Tokens:
        """Return the reply's tokens from index `first` on."""
        ids, logprobs = np.array(self.reply[first:], np.int32), np.array(self._logprobs[first:], np.float32)
        spans = [(max(start - first, 0), end - first, version) for start, end, version in self._spans if end > first]
        tokens = Tokens(ids, logprobs, finish_reason, spans)
        if self._likeliest:
            top_ids, top_logprobs = zip(*self._likeliest[first:], strict=True)
            tokens.arrays = {TOP_IDS: np.array(top_ids, np.int32), TOP_LOGPROBS: np.array(top_logprobs, np.float32)}
        if self._routes:
            tokens.input_arrays = {ROUTED_EXPERTS: np.concatenate(self._routes[first:])}
        return tokens

    def _sample(self, logits: Tensor, version: int) -> tuple[int, float]:
        # The generations of one prompt share their first logits, so nothing here may change them in place.
        if self._matcher:
            allowed = torch.from_numpy(self._matcher.allowed()[: len(logits)]).to(logits.device)
            logits = logits.masked_fill(~allowed, -torch.inf)
        if (penalty := self.request.sampling.repetition_penalty) != 1:
            if self._seen is None:
                self._seen = torch.zeros_like(logits, dtype=torch.bool)
                self._seen[self.tokens] = True
            self._seen[self.tokens[-1]] = True
            logits = torch.where(self._seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
        self._generator = self._generator or torch.Generator(logits.device).manual_seed(self.request.seed)
        token, logprobs = sample(logits, self.request.sampling, self._generator)
        if not np.isfinite(logprob := float(logprobs[token])):
            raise RollstreamError(f"version {version} of the weights gives logits that are not numbers")
        if self._matcher:
            self._matcher.advance(token)
        if self.request.sampling.top_logprobs:
            top = logprobs.topk(self.request.sampling.top_logprobs)
            self._likeliest.append((top.indices.tolist(), top.values.tolist()))
        return token, logprob


def sample(logits: Tensor, sampling: Sampling, generator: torch.Generator) -> tuple[int, Tensor]:
    """Sample a token, and return it with every token's logprob after temperature, min_p, top_k and top_p."""
    if sampling.temperature == 0:
        return int(logits.argmax()), logits.log_softmax(-1)
    logits = (logits - logits.max()) / max(sampling.temperature, 1e-6)
    if sampling.min_p:
        logits = logits.masked_fill(logits.exp() < sampling.min_p, -torch.inf)
    if 0 < sampling.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[-1], -torch.inf)
    if sampling.top_p < 1:
        ordered, order = logits.softmax(-1).sort(descending=True)
        logits = logits.index_fill(0, order[ordered.cumsum(-1) - ordered >= sampling.top_p], -torch.inf)
    logprobs = logits.log_softmax(-1)
    # The Gumbel-max trick, unlike a cumulative sum, hardly ever picks another token because of a batch's rounding.
    noise = -torch.rand(len(logits), generator=generator, dtype=torch.float64, device=logits.device).log()
    return int((logprobs.exp() / noise).argmax()), logprobs
