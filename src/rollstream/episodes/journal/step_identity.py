"""What makes a step on a rerun the same as one in the journal: its function and its arguments, by value.

An object that has no value, such as a client, is a *handle*. It is known by its class and by any attributes that name
the episode. Steps that differ only in unnamed handles would be matched by their order, so `is_mixed_up` reports them.
"""

import hashlib
import inspect
import os
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

import msgspec
import numpy as np
from pydantic import BaseModel

from rollstream.errors import PermanentError, describe
from rollstream.wire.media import image, is_image


def name_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__qualname__", type(function).__qualname__))


class StepIdentity(NamedTuple):
    """A step's digest, which is the same in any process, and the `id` of each handle that it says nothing of."""

    digest: bytes
    unnamed: list[int]


class StepIdentities:
    """The identities of one attempt's steps."""

    def __init__(self, episode_id: str) -> None:
        self._episode_id = episode_id
        self._handles: dict[int, tuple[object, list[str]]] = {}
        self._first: dict[bytes, tuple[list[int], bool]] = {}
        """By digest, the unnamed handles of the first such step, and whether the journal had it."""

    def of(self, call: "partial[Any]", scope: bytes = b"") -> StepIdentity:
        """Identify a call. Raises PermanentError if its arguments have no stable description."""
        description = _Description(self)
        try:
            plain = msgspec.to_builtins(call, order="deterministic", enc_hook=description.of)
        except (TypeError, ValueError, RecursionError) as error:
            raise PermanentError(
                f"the arguments of the recorded step {name_of(call)} cannot be compared: {describe(error)}"
            ) from None
        return StepIdentity(hashlib.blake2b(scope + repr(plain).encode(), digest_size=16).digest(), description.unnamed)

    def is_mixed_up(self, step: StepIdentity, *, in_journal: bool) -> bool:
        """Note a step's call, and return whether it and an earlier one may have got each other's results."""
        unnamed, replayed = self._first.setdefault(step.digest, (step.unnamed, in_journal))
        return replayed and unnamed != step.unnamed

    def names_of(self, handle: object) -> list[str]:
        """Return the attributes that named the episode when a handle was first seen.

        The rest of its state may be this process's own, or the work of steps that a rerun skips.
        """
        if id(handle) not in self._handles:
            texts = (str(each) for each in getattr(handle, "__dict__", {}).values() if isinstance(each, str | PurePath))
            self._handles[id(handle)] = handle, sorted(text for text in texts if self._episode_id in text)
        return self._handles[id(handle)][1]


class _Description:
    """Turns the parts of one call that are not plain data into plain data."""

    def __init__(self, identities: StepIdentities) -> None:
        self._identities = identities
        self._functions: set[int] = set()
        self.unnamed: list[int] = []

    def of(self, value: Any) -> Any:
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if inspect.ismethod(value) or inspect.isbuiltin(value):
            return [name_of(value), self._handle(value.__self__)]
        if inspect.isfunction(value):
            return self._function(value)
        if inspect.isclass(value) or inspect.ismodule(value):
            return value.__name__
        if isinstance(value, BaseModel):
            return dict(value)
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if is_image(value):
            return image(value).digest
        if hasattr(type(value), "_step_identity"):
            return [value._step_identity()]
        if hasattr(type(value), "__array__") and not (array := np.asarray(value)).dtype.hasobject:
            return [array.dtype.str, array.shape, array.tobytes()]
        has_equality = any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1])
        return repr(value) if has_equality else self._handle(value)

    def _function(self, function: Any) -> list[Any]:
        """Return a function's name, with its defaults and every value that it has captured."""
        if id(function) in self._functions:
            return [name_of(function)]
        self._functions.add(id(function))
        code, captured = function.__code__, []
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                captured.append(self._handle(cell.cell_contents) if name == "self" else cell.cell_contents)
        # Lambdas share a name, so their constants and the names that they use tell them apart.
        body = [code.co_names, [c for c in code.co_consts if not inspect.iscode(c)]] if "<" in code.co_name else []
        return [name_of(function), body, captured, function.__defaults__, function.__kwdefaults__]

    def _handle(self, handle: object) -> list[str]:
        if not (names := self._identities.names_of(handle)):
            self.unnamed.append(id(handle))
        return [name_of(handle), *names]
