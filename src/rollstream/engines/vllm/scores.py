"""Scores and top-k logprobs in vLLM's terms, which are the same for its Python API and its server."""

from collections.abc import Awaitable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from rollstream.wire import Floats, Ids
from rollstream.wire.tokens import Scores

Position = Mapping[int, float]
"""The logprobs that vLLM gives for one place, by token: of the token that is there, and of the likeliest."""


class Predictions(NamedTuple):
    """vLLM's answer to a greedy request for one token."""

    prompt: Sequence[Position]
    """A position for each token of the prompt but the first, if `prompt_logprobs` asked for them."""
    following: Position
    """The position after the prompt, if `logprobs` asked for it."""


class Predict(Protocol):
    def __call__(self, prompt: Ids, settings: dict[str, Any], /) -> Awaitable[Predictions]: ...


async def score_by(predict: Predict, tokens: Ids, top_logprobs: int, max_length: int) -> Scores:
    """Score a sequence with one request, or with two if it has the model's whole length."""
    positions: Sequence[Position] = []
    if 1 < len(tokens) < max_length:
        positions = (await predict(tokens, prompt_settings(top_logprobs))).prompt
    elif len(tokens) > 1:
        # A prompt must be shorter than the model's length, so the last token is scored as a candidate next token.
        # `logprob_token_ids` is meant for that, but it erases the top-k of the other requests in its batch. So a second
        # request allows only that token and the likeliest, which gives the difference between their logprobs.
        first = await predict(tokens[:-1], prompt_settings(top_logprobs))
        last, best = int(tokens[-1]), max(first.following, key=first.following.__getitem__)
        following = dict(first.following)
        if last not in following:
            pair = (await predict(tokens[:-1], pair_settings(last, best))).following
            following[last] = following[best] + pair[last] - pair[best]
        positions = [*first.prompt, following]
    found = [position[token] for position, token in zip(positions, tokens[1:].tolist(), strict=True)]
    return Scores(np.array(found, np.float32), *likeliest(positions, top_logprobs))


def prompt_settings(top_logprobs: int) -> dict[str, Any]:
    return {"max_tokens": 1, "temperature": 0, "prompt_logprobs": top_logprobs, "logprobs": top_logprobs}


def pair_settings(*allowed: int) -> dict[str, Any]:
    return {"max_tokens": 1, "temperature": 0, "allowed_token_ids": list(allowed), "logprobs": len(allowed)}


def likeliest(positions: Sequence[Position], count: int) -> tuple[Ids, Floats]:
    """Return the ids and logprobs of each position's likeliest tokens. Raises ValueError if one has too few."""
    ids, logprobs = np.empty((len(positions), count), np.int32), np.empty((len(positions), count), np.float32)
    for row, position in enumerate(positions if count else ()):
        if len(position) < count:
            raise ValueError(f"{len(position)} of the {count} likeliest tokens")
        ids[row] = top = sorted(position, key=position.__getitem__, reverse=True)[:count]
        logprobs[row] = [position[token] for token in top]
    return ids, logprobs
