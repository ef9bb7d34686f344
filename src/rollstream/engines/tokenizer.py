"""The tokenizer as an engine needs it: to know where a reply ends. Runners render and parse with their own copy."""

from collections.abc import Sequence
from typing import Any

from rollstream.config.engine import EngineConfig
from rollstream.errors import InputError, describe

# A decoder may drop the space at the start of its text, or find only part of a character there.
_CONTEXT_TOKENS = 4


def open_tokenizer(config: EngineConfig) -> Any:
    """Load the config's tokenizer with transformers."""
    from transformers import AutoTokenizer

    name, revision = config.tokenizer_source
    trust = bool(config.args.get("trust_remote_code"))
    try:
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust)
    except Exception as error:
        raise InputError(f"cannot load the tokenizer {name!r}: {describe(error)}") from error


def last_id(tokenizer: Any) -> int:
    """Return the highest id in a tokenizer's vocabulary, added tokens included."""
    return int(max(tokenizer.get_vocab().values()))


def check_tokenizer_fits(config: EngineConfig, tokenizer: Any, vocab_size: int) -> None:
    """Raise InputError if `engine.tokenizer` has ids that the model lacks.

    A model's own tokenizer is not checked, since some have an extra token that text never encodes to.
    """
    if config.tokenizer and (size := last_id(tokenizer) + 1) > vocab_size:
        raise InputError(
            f"engine.tokenizer: {config.tokenizer} has {size} token ids, and {config.model} only {vocab_size}: "
            "give the tokenizer that the model was trained with, or resize the model's embeddings"
        )


def completes_stop(tokenizer: Any, reply: Sequence[int], stops: Sequence[str]) -> bool:
    """Return whether the end of a reply has one of the stop strings, with special tokens written out.

    Only the last few tokens are decoded, so call this after each token.
    """
    # No token is shorter than a byte.
    longest = max(len(stop.encode(errors="replace")) for stop in stops)
    tail = list(reply[-longest - _CONTEXT_TOKENS :])
    text = tokenizer.decode(tail, skip_special_tokens=False, clean_up_tokenization_spaces=False)
    return any(stop in text for stop in stops)
