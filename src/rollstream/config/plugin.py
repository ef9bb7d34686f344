"""Loads, checks and calls a function that the config names, such as a reward or an operator."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from rollstream.config import Config
from rollstream.config.pipeline import Use
from rollstream.errors import InputError
from rollstream.util import user_code
from rollstream.util.loading import load, suggest

_INJECTED_ARGUMENTS = ("experience", "models")


class Plugin:
    """A configured function whose signature has been checked, and which is safe to call from an event loop."""

    def __init__(self, what: str, use: Use, built_in: Mapping[str, str], config: Config, inputs: Sequence[str]) -> None:
        """Load the function.

        `what` is its kind, for messages, and `inputs` names the leading arguments of each call.
        """
        self._label = f"{what} {use.use!r}"
        self.function: Callable[..., Any] = load(what, use.use, built_in, config.base)
        if not callable(self.function):
            raise self.refusal("is not a function")
        signature = inspect.signature(self.function)
        self._parameters = list(signature.parameters)[len(inputs) :]
        try:
            signature.bind_partial(*inputs)
        except TypeError:
            raise self.refusal(f"must take ({', '.join(inputs)})") from None
        for name in use.args:
            try:
                signature.bind_partial(*inputs, **{name: None})
            except TypeError:
                choices = set(self._parameters) - set(_INJECTED_ARGUMENTS)
                raise self.refusal(f"has no argument {name!r}: {suggest(name, choices)}") from None
        if self.takes("models") and not config.models:
            raise self.refusal("needs an auxiliary model, and the config lists none under `models`")
        self.signature = signature
        self.is_async = inspect.iscoroutinefunction(self.function)
        self.runs_inline = use.use in built_in and not self.is_async and not getattr(self.function, "blocks", False)
        """Whether the function is a built-in that returns at once, and so needs neither a thread nor a timeout."""

    def refusal(self, why: str) -> InputError:
        """Return an error whose message is the function's name followed by `why`."""
        return InputError(f"{self._label} {why}")

    def takes(self, name: str) -> bool:
        """Return whether the function has a parameter of this name, after the leading ones."""
        return name in self._parameters

    async def call(self, seconds: float, /, *inputs: Any, **args: Any) -> Any:
        """Call the function, with a timeout of `seconds`.

        A blocking function runs in a thread, since the event loop is shared with every other sample or group.
        """
        if self.runs_inline:
            return self.function(*inputs, **args)
        return await user_code.call_with_timeout(partial(self.function, *inputs, **args), seconds)
