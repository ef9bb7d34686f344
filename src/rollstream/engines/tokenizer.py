"""An engine's own copy of the tokenizer, for stop strings and constraints, and the check that it fits the model."""

from rollstream.config.engine import EngineConfig
from rollstream.errors import InputError
from rollstream.rendering.tokenizer import HuggingFaceTokenizer


def open_tokenizer(config: EngineConfig) -> HuggingFaceTokenizer:
    """Load the tokenizer of an engine that has a model."""
    name, revision = config.tokenizer_source
    return HuggingFaceTokenizer(name or config.model, bool(config.args.get("trust_remote_code")), revision)


def last_id(tokenizer: HuggingFaceTokenizer) -> int:
    """Return the highest id in a tokenizer's vocabulary, added tokens included."""
    return int(max(tokenizer.inner.get_vocab().values()))


def check_tokenizer_fits(config: EngineConfig, tokenizer: HuggingFaceTokenizer, vocab_size: int) -> None:
    """Raise InputError if `engine.tokenizer` has ids that the model lacks.

    A model's own tokenizer is not checked, since some have an extra token that text never encodes to.
    """
    if config.tokenizer and (size := last_id(tokenizer) + 1) > vocab_size:
        raise InputError(
            f"engine.tokenizer: {config.tokenizer} has {size} token ids, and {config.model} only {vocab_size}: "
            "give the tokenizer that the model was trained with, or resize the model's embeddings"
        )
