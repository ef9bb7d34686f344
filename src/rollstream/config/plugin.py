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
        self.signature, self._inputs = signature, inputs
        if problem := self.problem_with(use.args):
            raise self.refusal(problem)
        self.required = {
            name
            for name, parameter in list(signature.parameters.items())[len(inputs) :]
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            and name not in _INJECTED_ARGUMENTS
        }
        """The arguments that have no default, and so must come from the config or from a task."""
        if self.takes("models") and not config.models:
            raise self.refusal("needs an auxiliary model, and the config lists none under `models`")
        self.is_async = inspect.iscoroutinefunction(self.function)
        self.runs_inline = use.use in built_in and not self.is_async and not getattr(self.function, "blocks", False)
        """Whether the function is a built-in that returns at once, and so needs neither a thread nor a timeout."""

    def refusal(self, why: str) -> InputError:
        """Return an error whose message is the function's name followed by `why`."""
        return InputError(f"{self._label} {why}")

    def problem_with(self, arguments: Mapping[str, Any]) -> str | None:
        """Return why the function cannot be called with these keyword arguments, or None if it can."""
        for name, value in arguments.items():
            try:
                self.signature.bind_partial(*self._inputs, **{name: None})
            except TypeError:
                return f"has no argument {name!r}: {suggest(name, set(self._parameters) - set(_INJECTED_ARGUMENTS))}"
            # Annotations are often loose, such as `int` for any number, so only what is clearly no number is refused.
            parameter = self.signature.parameters.get(name)
            if parameter and parameter.annotation in (int, float, "int", "float") and not _may_be_number(value):
                return f"needs a number for its argument {name!r}, not {value!r:.80}"
        return None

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


def _may_be_number(value: Any) -> bool:
    try:
        float(value or 0)
    except (TypeError, ValueError):
        return False
    return True
