"""What a step returned or raised, as bytes. Nothing is pickled, and reading imports no module."""

import copy
import sys
from contextlib import suppress
from functools import reduce
from typing import Any

import msgspec
from pydantic import BaseModel

from rollstream.errors import PermanentError, storable
from rollstream.store.blobs.reference import SCRIPT_BYTES
from rollstream.wire.sharing import arrays

_UNSTORABLE = (TypeError, ValueError, OverflowError, RecursionError)


class _Error(msgspec.Struct, array_like=True):
    """An exception: the module and name of its class and of each base, its text, and what can be kept of its state."""

    classes: list[tuple[str, str]]
    text: str
    args: list[Any]
    attributes: dict[str, Any]
    members: "list[_Error]"
    """The exceptions in it, if it is a group."""


def _pack(value: Any) -> Any:
    return value.model_dump() if isinstance(value, BaseModel) else arrays.pack_inline(value)


def _unpack(code: int, data: memoryview) -> Any:
    return copy.deepcopy(arrays.view_inline(code, data))


_encode = msgspec.msgpack.Encoder(enc_hook=_pack).encode
_decode = msgspec.msgpack.Decoder(tuple[Any, _Error | None], ext_hook=_unpack).decode


def encode_value(value: Any, step: str) -> bytes:
    """Encode what a step returned. Raises PermanentError, which names `step`, if that cannot be stored."""
    try:
        data = _encode((value, None))
    except _UNSTORABLE as error:
        raise PermanentError(f"the result of the recorded step {step} cannot go in the journal: {error}") from None
    if len(data) > SCRIPT_BYTES:
        raise PermanentError(
            f"the result of the recorded step {step} takes {len(data):,} bytes, and the limit is {SCRIPT_BYTES:,}: "
            "keep the data elsewhere, and return its name"
        )
    return data


def encode_error(error: Exception) -> bytes:
    """Encode what a step raised, without any attribute that cannot be stored."""
    return _encode((None, _stored(error)))


def _stored(error: Exception) -> _Error:
    text = storable(str(error))
    args = list(error.args) if _fits(error.args) else [text]
    attributes = {name: value for name, value in vars(error).items() if _fits(value)}
    classes = [(cls.__module__, cls.__qualname__) for cls in type(error).__mro__]
    if isinstance(error, ExceptionGroup):
        return _Error(classes, text, [storable(error.message)], attributes, list(map(_stored, error.exceptions)))
    return _Error(classes, text, args, attributes, [])


def _fits(value: Any) -> bool:
    with suppress(*_UNSTORABLE):
        return len(_encode(value)) <= SCRIPT_BYTES
    return False


def replay(data: bytes) -> Any:
    """Return what a step returned, or raise what it raised."""
    value, error = _decode(data)
    if error:
        raise _rebuild(error)
    return value


def _rebuild(stored: _Error) -> Exception:
    """Return an exception with the original's name and text, which the same `except` clauses catch.

    Its class derives from the nearest of the original's that this process has loaded, whose `__init__` is not called.
    """
    name = stored.classes[0][1].rpartition(".")[2]
    args = [*stored.args, list(map(_rebuild, stored.members))] if stored.members else stored.args
    for module, path in stored.classes:
        with suppress(KeyError, AttributeError, TypeError):
            base: Any = reduce(getattr, path.split("."), sys.modules[module])
            if issubclass(base, Exception):
                cls: Any = type(name, (base,), {"__str__": lambda _: stored.text, "__module__": module})
                error: Exception = cls.__new__(cls, *args)
                vars(error).update(stored.attributes)
                return error
    return Exception(stored.text)
