"""Built-in rewards. Each is a plain function of a response and its task, as a user's own is."""

from typing import TYPE_CHECKING, Any

from rollstream.rewards.answers import exact, math
from rollstream.rewards.form import format, length
from rollstream.rewards.judging import judge
from rollstream.rewards.programs import code

if TYPE_CHECKING:
    from rollstream.rewards.algebra import symbolic as symbolic

__all__ = ["code", "exact", "format", "judge", "length", "math"]


def __getattr__(name: str) -> Any:
    if name != "symbolic":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from rollstream.rewards.algebra import symbolic  # Imported on first use, since it loads sympy.

    return symbolic
