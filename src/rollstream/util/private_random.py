"""Gives code that uses the global generators of `random` and `numpy.random` a pair of its own.

Saving and restoring the global state would need a lock around each call, so code that waits on I/O would take turns,
and other threads would still draw from it meanwhile. So the modules' functions are replaced, once in a process, by ones
that find their generator in a context variable. Where that is unset, they call the original.
"""

import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import numpy as np

from rollstream.util.user_code import pass_to_threads

_generators: ContextVar[dict[str, Any] | None] = ContextVar("generators", default=None)
pass_to_threads(_generators)
_NUMPY_ALIASES = {"ranf": "random_sample", "sample": "random_sample"}
_install_lock = threading.Lock()


class PrivateRandom:
    """A generator for `random` and one for `numpy.random`, which keep their state between `active` blocks."""

    def __init__(self, seed: int) -> None:
        redirect_global_functions()
        self._by_module = {"random": random.Random(seed), "numpy.random": np.random.RandomState(seed % 2**32)}

    @contextmanager
    def active(self) -> Iterator[None]:
        """Have this block use these generators, with the tasks that it starts and its calls through `user_code`."""
        token = _generators.set(self._by_module)
        try:
            yield
        finally:
            _generators.reset(token)


class _Redirected:
    """The replacement of one function. It is an object, since a function would become a method in a class's body."""

    def __init__(self, module: str, name: str, method: str, original: Callable[..., Any]) -> None:
        self._module, self._method = module, method
        self.__name__, self.__doc__, self.__wrapped__ = name, original.__doc__, original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        own = _generators.get()
        return (getattr(own[self._module], self._method) if own else self.__wrapped__)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve_name, (f"{self._module}:{self.__name__}",)


def redirect_global_functions() -> None:
    """Replace the functions in every loaded module, since `from random import choice` may already have run.

    A process that will play episodes calls this before it imports users' code. That code may keep a function where no
    search finds it, as in `def reset(self, draw=random.random)`, and numba knows the functions by their identity.
    """
    with _install_lock:
        if isinstance(random.seed, _Redirected):
            return
        replacements = {}
        for module, kind in ((random, random.Random), (np.random, np.random.RandomState)):
            for name in module.__all__:
                method = name if hasattr(kind, name) else _NUMPY_ALIASES.get(name)
                if method:
                    original = getattr(module, name)
                    replacements[id(original)] = _Redirected(module.__name__, name, method, original)
        for loaded in list(sys.modules.values()):
            if issubclass(type(loaded), ModuleType):
                # Reading an attribute in the usual way would make a lazy module load.
                names = object.__getattribute__(loaded, "__dict__")
                names.update(
                    {name: replacements[id(old)] for name, old in list(names.items()) if id(old) in replacements}
                )
