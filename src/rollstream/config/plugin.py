"""A function that the config names, such as a reward or an operator: loaded, checked, and safe to call from a loop."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from rollstream.config import Config
from rollstream.config.pipeline import Use
from rollstream.errors import InputError
from rollstream.util import user_code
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
        return await user_code.call_with_timeout(partial(self.function, *inputs, **args), seconds)
