"""The reply that `sim` gives to a request that was interrupted, and went on in further requests."""

from collections.abc import Sequence

import numpy as np

from rollstream.engines.sim import expected
from rollstream.util.seeds import derive
from rollstream.wire import Floats, Ids


def expected_reply(prompt: Ids, seed: int, length: int, offsets: Sequence[int] = ()) -> tuple[Ids, Floats]:
    """Return the tokens and logprobs of a reply that was resumed at each of these offsets."""
    ids, logprobs = expected(prompt, seed, length)
    ids, logprobs = ids.copy(), logprobs.copy()
    for offset in offsets:
        longer = np.concatenate([prompt, ids[:offset]])
        ids[offset:], logprobs[offset:] = expected(longer, derive(seed, offset), len(ids[offset:]))
    return ids, logprobs


def resumed_at(prompt: Ids, seed: int, ids: Ids, logprobs: Floats) -> tuple[int, ...]:
    """Return the offsets at which a reply must have been resumed. If it is corrupt, no offsets explain it."""
    offsets = [0]
    while True:
        length = matching_length((ids, logprobs), expected_reply(prompt, seed, len(ids), offsets[1:]))
        if length in (len(ids), offsets[-1]):
            return tuple(offsets[1:])
        offsets.append(length)


def matching_length(one: tuple[Ids, Floats], other: tuple[Ids, Floats]) -> int:
    """Return how many tokens at the start of two replies have the same id and logprob."""
    length = min(map(len, (*one, *other)))
    same = (one[0][:length] == other[0][:length]) & (one[1][:length] == other[1][:length])
    return length if same.all() else int(same.argmin())
