"""Turns vLLM's outputs, each of which has only the new tokens of a request, into a reply and its chunks."""

from typing import Any

import numpy as np

from rollstream.engines.chunks import ChunkTimer
from rollstream.engines.protocol import OnChunk, Request
from rollstream.engines.vllm.routes import RouteLayout
from rollstream.errors import RollstreamError
from rollstream.wire import Floats, Ids, Span
from rollstream.wire.experience import ROUTED_EXPERTS, TOP_IDS, TOP_LOGPROBS
from rollstream.wire.tokens import Tokens


class StreamedReply:
    """One reply, from the outputs of one or more consecutive vLLM requests. All but the last of those were aborted."""

    def __init__(
        self, request: Request, on_chunk: OnChunk | None, on_adapters: bool = False, routes: RouteLayout | None = None
    ) -> None:
        """`on_adapters` says that the versions are those of adapters, which vLLM's own spans do not show.

        A reply with `routes` can have no `on_chunk`.
        """
        self._request, self._routes = request, routes
        self._on_chunk, self._timer, self._on_adapters = on_chunk, ChunkTimer(request), on_adapters
        self._chunks: list[Tokens] = []
        self._unsent: list[Any] = []
        self._unsent_spans: list[Span] = []
        self._request_spans: list[Span] = []
        """The spans of the current vLLM request, to compare with those of its last output."""

    def add(self, output: Any, version: int) -> None:
        """Take in an output whose tokens all have this version, and send a chunk if one is due."""
        self._unsent.append(output)
        unsent = _extend(self._unsent_spans, len(output.token_ids), version)
        _extend(self._request_spans, len(output.token_ids), version)
        if output.finish_reason:
            ours, self._request_spans = self._request_spans, []
            if not self._on_adapters and ours != spans_of(output):
                raise RollstreamError(f"the chunks of a reply have the spans {ours}, and vLLM {spans_of(output)}")
        elif unsent and self._on_chunk and self._timer.take(unsent):
            self._chunks.append(tokens_of(self._request, self._unsent, self._unsent_spans))
            self._unsent, self._unsent_spans = [], []
            self._on_chunk(self._chunks[-1])

    def joined(self) -> Tokens:
        """Return the reply so far, once a request has ended. It has no `finish_reason` if that was aborted."""
        rest = tokens_of(self._request, self._unsent, self._unsent_spans.copy(), self._routes)
        return Tokens.join([*self._chunks, rest])


def _extend(spans: list[Span], count: int, version: int) -> int:
    """Add tokens of one version to the end of `spans`, and return how many tokens they then cover."""
    start = spans[-1][1] if spans else 0
    if count:
        spans.append((spans.pop()[0] if spans and spans[-1][2] == version else start, start + count, version))
    return start + count


def spans_of(output: Any) -> list[Span]:
    """Return the spans of a whole request, given its last output."""
    return [(span.start, span.end, int(span.version)) for span in output.weight_versions]


def tokens_of(request: Request, outputs: list[Any], spans: list[Span], routes: RouteLayout | None = None) -> Tokens:
    """Return the tokens of consecutive outputs. With `routes`, they must be all of the reply's so far."""
    ids = np.array([token for output in outputs for token in output.token_ids], np.int32)
    listed = [output.logprobs for output in outputs]
    logprobs = np.array([each.logprobs[start] for each in listed for start in each.start_indices], np.float32)
    if len(logprobs) != len(ids):
        raise RollstreamError(f"vLLM gave {len(ids)} tokens and {len(logprobs)} logprobs")
    if not np.isfinite(logprobs).all():
        raise RollstreamError("the weights give logits that are not numbers")
    reason = outputs[-1].finish_reason
    tokens = Tokens(ids, logprobs, reason if reason in ("stop", "length") else "", spans)
    if request.sampling.top_logprobs:
        tokens.arrays[TOP_IDS], tokens.arrays[TOP_LOGPROBS] = _likeliest(listed, request.sampling.top_logprobs)
    if routes and len(ids):
        parts = [output.routed_experts for output in outputs if output.routed_experts is not None]
        tokens.input_arrays = {ROUTED_EXPERTS: routes.rows(request, len(ids), parts)}
    return tokens


def _likeliest(listed: list[Any], count: int) -> tuple[Ids, Floats]:
    """Return the ids and logprobs of the likeliest tokens, given the `FlatLogprobs` of consecutive outputs.

    A position lists the sampled token, and then the likeliest in order, which may hold it again. Where vLLM has merged
    outputs that were waiting to be read, it has dropped that repeat. Either way the last `count` entries are the top.
    """
    ids, logprobs = [], []
    for each in listed:
        for start, end in zip(each.start_indices, each.end_indices, strict=True):
            if end - start not in (count, count + 1):
                raise RollstreamError(f"vLLM gave {end - start} logprobs for a token, and top_logprobs is {count}")
            ids += each.token_ids[end - count : end]
            logprobs += each.logprobs[end - count : end]
    top_ids, top = np.array(ids, np.int32).reshape(-1, count), np.array(logprobs, np.float32).reshape(-1, count)
    order = np.argsort(-top, kind="stable")
    return np.take_along_axis(top_ids, order, 1), np.take_along_axis(top, order, 1)
