"""Writes a dataset's entry as text and reads it back, with the types that its scorer expects.

Plain JSON would turn tuples into lists and numeric keys into strings, and a pickle would be code at rest. So each value
that JSON lacks becomes an object of one key, which names its type.
"""

import json
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

_COLLECTIONS = (tuple, set, frozenset)
_NUMBERS = (Fraction, Decimal, complex)
_READERS: dict[str, Callable[[Any], Any]] = {kind.__name__: kind for kind in (dict, *_COLLECTIONS, *_NUMBERS)}
_READERS["numpy"] = lambda pair: np.array(pair[1], pair[0])[()]


def encode_entry(entry: dict[str, Any]) -> str:
    """Return an entry as JSON text. Raises TypeError for a value that could not be read back."""
    return json.dumps(_tagged(entry), separators=(",", ":"))


def decode_entry(text: str) -> dict[str, Any]:
    """Return the entry that `encode_entry` was given."""
    entry: dict[str, Any] = json.loads(text, object_hook=_untagged)
    return entry


def _tagged(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (str, int, float, bool):
        return value
    if kind is list:
        return [_tagged(item) for item in value]
    if kind is dict:
        return {"dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    if kind in _COLLECTIONS:
        return {kind.__name__: [_tagged(item) for item in value]}
    if kind in _NUMBERS:
        return {kind.__name__: str(value)}
    if isinstance(value, np.ndarray | np.generic):
        return {"numpy": [value.dtype.str, _tagged(value.tolist())]}
    raise TypeError(f"its entry holds a {kind.__module__}.{kind.__name__}, which a task cannot carry")


def _untagged(tagged: dict[str, Any]) -> Any:
    ((name, value),) = tagged.items()
    return _READERS[name](value)
