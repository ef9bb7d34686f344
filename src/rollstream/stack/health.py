"""For container health checks: a service touches the file named by ROLLSTREAM_HEALTH_FILE for as long as it is well.

Looking at a file's age costs next to nothing, where a check that started Python would cost a second each time.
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
    """Well means that the event loop turns and Redis answers."""
    while os.environ.get(VARIABLE):
        await store.client.call("PING")
        touch()
        await asyncio.sleep(2)
    await asyncio.Future()
