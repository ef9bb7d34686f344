"""How a config was named on the command line, so that an error can suggest a command that is ready to paste."""

import json
import os
from dataclasses import asdict, dataclass, field
from typing import Self

VARIABLE = "ROLLSTREAM_INVOCATION"
"""The environment variable in which a stack passes its invocation on to its services."""


@dataclass
class Invocation:
    """A config's file and overrides. All instances are equal, so that configs compare by their settings alone."""

    path: str | None = field(default=None, compare=False)
    """The file as it was given, or None if the config came from no file."""
    overrides: list[str] = field(default_factory=list, compare=False)
    command: list[str] = field(default_factory=list, compare=False)
    """`run` or `up` and its options, if one of those loaded the config."""

    def as_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> Self:
        """Take the invocation that a stack has passed on out of the environment."""
        return cls(**json.loads(os.environ.pop(VARIABLE, "{}")))
