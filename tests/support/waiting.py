"""Tests wait for a condition, never for a time. The limits are only there so that a failure ends."""

import asyncio
import inspect
import time


def until(condition, limit=120):
    """Poll a condition, and return its first true value."""
    deadline = time.monotonic() + limit
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {limit} s: {inspect.getsource(condition).strip()}"
        time.sleep(0.02)
    return value


async def eventually(condition, limit=120):
    """Poll a condition as `until` does, on an event loop. The condition may be async."""
    deadline = time.monotonic() + limit
    while True:
        value = condition()
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline, f"still false after {limit} s: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(0.01)
