"""All of a run's live state. No other layer knows a Redis key or a line of Lua."""

from rollstream.store.store import Store

__all__ = ["Store"]
