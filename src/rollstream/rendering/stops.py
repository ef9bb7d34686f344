"""Cuts a reply at its first stop string, since an engine may sample a few tokens past one."""

from bisect import bisect_left
from collections.abc import Sequence

from rollstream.rendering.tokenizer import Tokenizer
from rollstream.wire.tokens import Tokens


def cut_at_stop(tokenizer: Tokenizer, tokens: Tokens, stop: Sequence[str]) -> Tokens:
    """End a reply with the token that completes a stop string, which may have special tokens in it."""

    def has_stop(length: int) -> bool:
        texts = (tokenizer.decode(tokens.ids[:length], special=special) for special in (False, True))
        return any(string in text for text in texts for string in stop)

    if not stop or not has_stop(len(tokens)):
        return tokens
    cut = tokens[: bisect_left(range(len(tokens)), True, key=has_stop) if has_stop(len(tokens) - 1) else None]
    cut.finish_reason = "stop"
    return cut


def before_stop(text: str, stop: Sequence[str]) -> str:
    """Return the text before the first stop string in it."""
    return text[: min((text.index(string) for string in stop if string in text), default=None)]
