"""What makes a step on a rerun the same as one in the journal: its function and its arguments, by value."""

import inspect
import os
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any

import msgspec
import numpy as np
from pydantic import BaseModel

from rollstream.errors import PermanentError, describe


def name_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__qualname__", type(function).__qualname__))


class StepIdentities:
    """Describes the steps of one attempt in text that is the same in any process."""

    def __init__(self, episode_id: str) -> None:
        self._episode_id = episode_id
        self._handles: dict[int, tuple[object, list[str]]] = {}

    def of(self, call: "partial[Any]") -> bytes:
        """Describe a call. Raises PermanentError if its arguments have no stable description."""
        try:
            plain = msgspec.to_builtins(self._function(call), order="deterministic", enc_hook=self._other)
        except (TypeError, ValueError, RecursionError) as error:
            raise PermanentError(
                f"the arguments of the recorded step {name_of(call)} cannot be compared: {describe(error)}"
            ) from None
        return repr(plain).encode()

    def _function(self, function: Any) -> list[Any]:
        """Return a function's name, with every value that it was bound to or that it has captured."""
        if isinstance(function, partial):
            return [self._function(function.func), function.args, function.keywords]
        if inspect.ismethod(function) or inspect.isbuiltin(function):
            return [name_of(function), self._handle(function.__self__)]
        if not inspect.isfunction(function):
            return self._handle(function)
        captured = []
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                value = cell.cell_contents
                # A captured function is not followed, since it may capture itself.
                is_handle = name == "self" or (callable(value) and not inspect.ismethod(value))
                captured.append(self._handle(value) if is_handle else value)
        # Lambdas share a name, so their constants and the names that they use tell them apart.
        code = function.__code__
        body = [code.co_names, [c for c in code.co_consts if not inspect.iscode(c)]] if "<" in code.co_name else []
        return [name_of(function), body, captured, function.__defaults__, function.__kwdefaults__]

    def _other(self, value: Any) -> Any:
        """Describe a value that is not plain data."""
        if isinstance(value, BaseModel):
            return dict(value)
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(type(value), "__array__") and not (array := np.asarray(value)).dtype.hasobject:
            return [array.dtype.str, array.shape, array.tobytes()]
        if callable(value):
            return self._function(value)
        # A class that defines equality has values, and any other has handles.
        has_equality = any("__eq__" in vars(cls) for cls in type(value).__mro__[:-1])
        return repr(value) if has_equality else self._handle(value)

    def _handle(self, value: object) -> list[str]:
        """Describe an object, such as a sandbox's client, by its class and any attributes that name the episode.

        The rest of its state may be this process's own, or the work of steps that a rerun skips. For that reason too,
        it keeps the description that it had when it was first seen.
        """
        if id(value) not in self._handles:
            texts = (str(each) for each in getattr(value, "__dict__", {}).values() if isinstance(each, str | PurePath))
            names = sorted(text for text in texts if self._episode_id in text)
            self._handles[id(value)] = value, [name_of(value), *names]
        return self._handles[id(value)][1]
