"""A call on every runner, and what comes back. Arguments and results are JSON values."""

from typing import Any

import msgspec


class Call(msgspec.Struct):
    """A request to run one function on every runner."""

    token: str
    """A random id, so that a call which is sent twice runs once."""
    name: str
    """A name that the config lists under `runners.calls`, never an import path."""
    args: list[Any]
    timeout: float
    """The most seconds for each runner to answer."""


class Answer(msgspec.Struct, omit_defaults=True):
    """One runner's answer to a `RunnerCall`."""

    value: Any = None
    """What the function returned, as a JSON value."""
    error: str | None = None
    """Why there is no value, or None if the call succeeded."""
