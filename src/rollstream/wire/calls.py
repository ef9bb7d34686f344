"""A call on every runner, and what comes back. Arguments and results are JSON values."""

from typing import Any

import msgspec


class Call(msgspec.Struct):
    token: str
    name: str
    """A name that the config lists under `runners.calls`, never an import path."""
    args: list[Any]
    timeout: float


class Answer(msgspec.Struct, omit_defaults=True):
    """One runner's: its `value`, or why there is none."""

    value: Any = None
    error: str | None = None
