"""Built-in rewards. Each is a plain function of a response and its task, as a user's own is."""

from rollstream.rewards.answers import exact, math

__all__ = ["exact", "math"]
