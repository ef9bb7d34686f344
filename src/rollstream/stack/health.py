"""Container health checks: a healthy service keeps touching the file that ROLLSTREAM_HEALTH_FILE names.

Checking a file's age costs next to nothing, whereas a check that started Python would cost a second each time.
"""

import asyncio
import os
from pathlib import Path

from rollstream.store import Store

VARIABLE = "ROLLSTREAM_HEALTH_FILE"


def touch() -> None:
    if path := os.environ.get(VARIABLE):
        Path(path).touch()


async def keep_touching(store: Store) -> None:
    """Touch the health file for as long as the event loop runs and Redis answers. This never returns."""
    while os.environ.get(VARIABLE):
        await store.client.call("PING")
        touch()
        await asyncio.sleep(2)
    await asyncio.Future()
