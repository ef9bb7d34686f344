"""A run's live state in Redis, and its archive. No other layer knows a Redis key or a line of Lua.

Start with `keys.py`, which lists every key, and `store.py`, the entry point. Each change of state is one Lua script, in
the `lua/` folder beside the module that runs it. Sending a script twice does what sending it once does.
"""

from rollstream.store.store import Store

__all__ = ["Store"]
