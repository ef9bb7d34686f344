"""Container health checks: a healthy service keeps touching the file that ROLLSTREAM_HEALTH_FILE names.

Checking a file's age costs next to nothing, whereas a check that started Python would cost a second each time.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

VARIABLE = "ROLLSTREAM_HEALTH_FILE"
INTERVAL = 2.0


def touch() -> None:
    if path := os.environ.get(VARIABLE):
        Path(path).touch()


async def keep_touching(check: Callable[[], Awaitable[object]] | None = None) -> None:
    """Touch the health file for as long as the event loop runs and `check` returns. This never returns."""
    while os.environ.get(VARIABLE):
        if check:
            await check()
        touch()
        await asyncio.sleep(INTERVAL)
    await asyncio.Future()
