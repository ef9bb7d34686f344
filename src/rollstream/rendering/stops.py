"""Finds stop strings in a reply: token by token for an engine, and in the whole for whoever records it."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from rollstream.rendering.tokenizer import Tokenizer
from rollstream.wire import Ids
from rollstream.wire.tokens import Tokens

# A decoder may drop the space at the start of its text, or find only part of a character there.
_CONTEXT_TOKENS = 4


def _has_stop(tokenizer: Tokenizer, ids: Ids, stop: Sequence[str]) -> bool:
    """Return whether the text has a stop string, with its special tokens written out or left out."""
    texts = (tokenizer.decode(ids, special=special) for special in (False, True))
    return any(string in text for text in texts for string in stop)


def completes_stop(tokenizer: Tokenizer, reply: Sequence[int], stop: Sequence[str]) -> bool:
    """Return whether the end of a reply has a stop string. Only that end is decoded, so call this after each token."""
    # No token is shorter than a byte.
    longest = max(len(string.encode(errors="replace")) for string in stop)
    return _has_stop(tokenizer, np.array(reply[-longest - _CONTEXT_TOKENS :], np.int32), stop)


def cut_at_stop(tokenizer: Tokenizer, tokens: Tokens, stop: Sequence[str]) -> Tokens:
    """End a reply with the token that completes a stop string, since a server may have sampled past that."""

    def has_stop(length: int) -> bool:
        return _has_stop(tokenizer, tokens.ids[:length], stop)

    if not stop or not has_stop(len(tokens)):
        return tokens
    cut = tokens[: bisect_left(range(len(tokens)), True, key=has_stop) if has_stop(len(tokens) - 1) else None]
    cut.finish_reason = "stop"
    return cut


def first_stop(tokenizer: Tokenizer, ids: Ids, stop: Sequence[str]) -> str | None:
    """Return the stop string that comes first in a reply, if any is in it."""
    for special in (False, True) if stop else ():
        text = tokenizer.decode(ids, special=special)
        if found := [string for string in stop if string in text]:
            return min(found, key=text.index)
    return None


def before_stop(text: str, stop: Sequence[str]) -> str:
    """Return the text before the first stop string in it."""
    return text[: min((text.index(string) for string in stop if string in text), default=None)]
