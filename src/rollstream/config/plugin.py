"""A function that the config names, such as a reward or an operator: loaded, checked, and safe to call from a loop."""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from rollstream.config import Config
from rollstream.config.pipeline import Use
from rollstream.errors import InputError, RollstreamError
from rollstream.util.aio import cancel, in_thread
from rollstream.util.loading import load, suggest

_SUPPLIED = ("experience", "models")


class Plugin:
    def __init__(self, what: str, use: Use, built_in: Mapping[str, str], config: Config, inputs: Sequence[str]) -> None:
        """`inputs` names the arguments that every call starts with."""
        self._title = f"{what} {use.use!r}"
        self.function: Callable[..., Any] = load(what, use.use, built_in, config.base)
        if not callable(self.function):
            raise self.refusal("is not a function")
        signature = inspect.signature(self.function)
        self._names = list(signature.parameters)[len(inputs) :]
        try:
            signature.bind_partial(*inputs)
        except TypeError:
            raise self.refusal(f"must take ({', '.join(inputs)})") from None
        for name in use.args:
            try:
                signature.bind_partial(*inputs, **{name: None})
            except TypeError:
                choices = set(self._names) - set(_SUPPLIED)
                raise self.refusal(f"has no argument {name!r}: {suggest(name, choices)}") from None
        if self.takes("models") and not config.models:
            raise self.refusal("needs an auxiliary model, and the config lists none under `models`")
        self.signature = signature
        self.is_async = inspect.iscoroutinefunction(self.function)
        self.quick = use.use in built_in and not self.is_async and not getattr(self.function, "blocks", False)
        """Ours and known to return at once, so it needs neither a thread nor a timer."""

    def refusal(self, why: str) -> InputError:
        return InputError(f"{self._title} {why}")

    def takes(self, name: str) -> bool:
        return name in self._names

    async def call(self, seconds: float, /, *inputs: Any, **args: Any) -> Any:
        """A blocking function runs in a thread, since the event loop is shared with every other sample or group."""
        if self.quick:
            return self.function(*inputs, **args)
        call = asyncio.create_task(self._call(partial(self.function, *inputs, **args)))
        try:
            await asyncio.wait([call], timeout=seconds)
            if not call.done():
                raise RollstreamError(f"timed out after {seconds:g} s")
            if call.cancelled():
                raise RollstreamError("it raised CancelledError")
            return call.result()
        finally:
            await cancel(call)

    async def _call(self, function: Callable[[], Any]) -> Any:
        threads: list[int] = []

        def work() -> Any:
            threads.append(threading.get_ident())
            try:
                return function()
            finally:
                threads.clear()

        def interrupt() -> None:
            """This ends a loop in Python, which would take a core for good. It cannot end a call into C."""
            for thread in list(threads):
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))

        try:
            result = function() if self.is_async else await in_thread(work, interrupt)
            return await result if inspect.isawaitable(result) else result
        except SystemExit as error:
            raise RollstreamError(f"it called sys.exit({error.code!r})") from error
