"""Constrained replies, through llguidance, which is imported when the first is asked for.

The transformers engine takes its masks from here. vLLM computes its own, and this module checks the constraint before
vLLM sees it and the reply afterwards, since vLLM answers a grammar that fails in mid-reply by ending the reply.
"""

import asyncio
import threading
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollstream.engines.protocol import Constraint, Request
from rollstream.errors import PermanentError, describe
from rollstream.wire.tokens import Tokens

_MAX_ERROR_LENGTH = 400


class Matcher:
    """The state of one reply in the grammar of its constraint. Each method raises PermanentError if that fails."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def allowed(self) -> NDArray[np.bool_]:
        """Return whether each token may come next. The end token may once the text matches."""
        mask = np.frombuffer(self._inner.compute_logit_bias(), np.uint8) > 0
        if error := self._inner.get_error():
            reason = "no token can continue the reply" if error.startswith("NoExtensionBias") else error
            raise PermanentError(f"the constraint cannot be used: {' '.join(reason.split())[:_MAX_ERROR_LENGTH]}")
        return mask

    def advance(self, token: int) -> None:
        self._inner.consume_token(token)

    async def verify(self, reply: Tokens, remedy: str) -> None:
        """Check a whole reply that was sampled elsewhere. One that was cut short need only be the start of a match."""
        if not await asyncio.to_thread(self._inner.consume_tokens, reply.ids.tolist()):
            raise PermanentError(f"the reply does not keep to its constraint: {remedy}")


class Grammars:
    """Compiles constraints for one model."""

    def __init__(self, tokenizer: Callable[[], Any], vocab_size: int = 0) -> None:
        """`tokenizer` returns the transformers tokenizer. `vocab_size` is the width of the model's logits, if known."""
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._vocabulary: Any = None
        self._lock = threading.Lock()

    async def matcher(self, request: Request) -> Matcher | None:
        """Compile a request's constraint, if it has one. Raises PermanentError if it is not valid."""
        if request.constraint is None:
            return None
        if request.sampling.ignore_eos:
            raise PermanentError("a constrained reply ends with the end token, so it cannot have `ignore_eos`")
        return await asyncio.to_thread(self._compile, request.constraint)

    def _compile(self, constraint: Constraint) -> Matcher:
        try:
            from llguidance import LLMatcher, LLParserLimits, grammar_from
        except ImportError:
            raise PermanentError("constrained replies need llguidance: pip install llguidance") from None
        try:
            grammar = grammar_from(*_source(constraint))
        except (ValueError, RecursionError) as error:
            raise PermanentError(f"the constraint cannot be used: {error}") from None
        limits = LLParserLimits(verbose_errors=False)
        matcher = Matcher(LLMatcher(self._load_vocabulary(), grammar, log_level=0, limits=limits))
        matcher.allowed()
        return matcher

    def _load_vocabulary(self) -> Any:
        from llguidance.hf import from_tokenizer

        with self._lock:
            if self._vocabulary is None:
                tokenizer = self._tokenizer()
                try:
                    self._vocabulary = from_tokenizer(tokenizer, max(self._vocab_size, len(tokenizer)))
                except ValueError as error:
                    raise PermanentError(f"llguidance cannot use this model's tokenizer: {describe(error)}") from None
            return self._vocabulary


def _source(constraint: Constraint) -> tuple[Any, str]:
    """Return a constraint as llguidance's name for its format, and its text."""
    if sum(field is not None for field in msgspec.structs.astuple(constraint)) != 1:
        raise ValueError("give exactly one of a schema, a regex, choices and a grammar")
    if constraint.grammar is not None:
        return "lark", constraint.grammar
    if constraint.regex is not None:
        return "regex", constraint.regex
    if constraint.schema is not None:
        # llguidance pastes the text into a larger JSON document unread.
        msgspec.json.decode(constraint.schema)
        return "json_schema", constraint.schema
    if not constraint.choices:
        raise ValueError("there are no choices")
    return "choice", msgspec.json.encode(constraint.choices).decode()
