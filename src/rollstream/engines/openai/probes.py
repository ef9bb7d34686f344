"""Finds out what a server can do, since it may ignore a field that it does not know."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np

from rollstream.engines.openai.server import ServerRefusedError
from rollstream.engines.protocol import OnChunk, Request
from rollstream.errors import RollstreamError
from rollstream.wire import Sampling
from rollstream.wire.experience import TOP_LOGPROBS
from rollstream.wire.tokens import Tokens

Complete = Callable[[Request], Awaitable[Tokens]]

_PROMPT = np.array([11, 7, 5, 13], np.int32)
_LENGTH = 6
# Each of these values leaves only the likeliest token.
_FILTERS: dict[str, Any] = {"top_k": 1, "top_p": 1e-5, "min_p": 1.0}
_MOST_TIED_TOKENS = 4


def probe(**settings: Any) -> Request:
    return Request(_PROMPT, Sampling(_LENGTH, ignore_eos=True, **settings), 0)


async def missing_settings(complete: Complete, url: str) -> dict[str, str]:
    """Return the settings that the server does not apply to both its sampling and its logprobs, with their remedies."""
    honoured = {name for name, value in _FILTERS.items() if await _filters(complete, {name: value})}
    if not honoured:
        remedy = f"{url} gives logprobs from before it: start the server with --logprobs-mode processed_logprobs"
        return dict.fromkeys((*_FILTERS, "temperature", "repetition_penalty", "constraint"), remedy)
    if await _penalises(complete):
        honoured.add("repetition_penalty")
    return dict.fromkeys({*_FILTERS, "repetition_penalty"} - honoured, f"{url} ignores or refuses that setting")


async def can_stream(stream: Callable[[Request, OnChunk], Awaitable[Tokens]]) -> bool:
    """Return whether a streamed reply has each of its token ids once, with a logprob."""
    with suppress(RollstreamError):
        return len(await stream(msgspec.structs.replace(probe(), chunk_tokens=_LENGTH), lambda _: None)) == _LENGTH
    return False


async def gives_top_logprobs(complete: Complete) -> bool:
    """Return whether a reply comes with the ids and logprobs of each place's likeliest tokens."""
    with suppress(RollstreamError):
        reply = await complete(probe(temperature=0, top_logprobs=2))
        return bool((reply.arrays[TOP_LOGPROBS][:, 0] == reply.logprobs).all())
    return False


async def _filters(complete: Complete, settings: dict[str, Any]) -> bool:
    """Return whether each token had the probability 1, or an equal share of it among a few that were tied."""
    with suppress(ServerRefusedError):
        ties = np.exp(-(await complete(probe(**settings))).logprobs.astype(float).clip(-20))
        return bool((np.abs(ties - ties.round()) < 1e-4 * ties).all() and ties.max() < _MOST_TIED_TOKENS + 1)
    return False


async def _penalises(complete: Complete) -> bool:
    """Return whether a huge penalty gives a reply of new tokens, and a tiny one a reply that repeats itself."""
    with suppress(ServerRefusedError):
        replies = [await complete(probe(temperature=0, repetition_penalty=penalty)) for penalty in (100, 0.01)]
        many, few = (len(np.setdiff1d(reply.ids, _PROMPT)) for reply in replies)
        return many - few >= _LENGTH // 2
    return False
