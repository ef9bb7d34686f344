"""Turns the `schema`, `regex` or `choices` of `Chat.generate` into an engine's constraint."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec
from pydantic import PydanticUserError, TypeAdapter

from rollstream.engines.protocol import Constraint
from rollstream.errors import PermanentError, describe


def constraint_of(schema: Any, regex: str | None, choices: Sequence[str] | None) -> Constraint | None:
    """Return the constraint that one of the arguments gives, if any. Raises PermanentError if it is not valid."""
    if schema is None and regex is None and choices is None:
        return None
    if sum(given is not None for given in (schema, regex, choices)) > 1:
        raise PermanentError("give only one of schema, regex and choices")
    if choices is not None:
        texts = () if isinstance(choices, str) else tuple(choices)
        if not texts or not all(isinstance(text, str) for text in texts):
            raise PermanentError(f"choices are a list of one or more texts, not {choices!r:.80}")
        return Constraint(choices=texts)
    if regex is not None:
        if not isinstance(regex, str):
            raise PermanentError(f"a regex is given as text, not as {regex!r:.80}")
        return Constraint(regex=regex)
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        return Constraint(schema=json.dumps(schema) if isinstance(schema, Mapping) else _schema_of_type(schema))
    except (PydanticUserError, TypeError, ValueError) as error:
        raise PermanentError(f"{schema!r:.80} is no JSON schema, and no type that has one: {describe(error)}") from None


@lru_cache(maxsize=256)
def _schema_of_type(kind: Any) -> str:
    is_struct = isinstance(kind, type) and issubclass(kind, msgspec.Struct)
    return json.dumps(msgspec.json.schema(kind) if is_struct else TypeAdapter(kind).json_schema())
