"""Keeps an eye on a stack that this command has started."""

import asyncio
from collections.abc import Awaitable, Callable

from rollstream.cli.pace import Pace
from rollstream.cli.progress import progress
from rollstream.errors import RollstreamError
from rollstream.metrics.status import status
from rollstream.store import Store

_EVERY = 0.5


async def track(store: Store, pace: Pace, outstanding: Callable[[], Awaitable[str | None]] | None = None) -> None:
    """Shows progress, and raises if the run fails.

    With `outstanding`, which says what is left once the last task is done, it returns when nothing is.
    """
    with progress(pace) as show:
        while True:
            account = await status(store)
            if account["error"]:
                raise RollstreamError(account["error"])
            pace.update(account)
            if outstanding and account["ended"] and not account["pending"]:
                account["waiting_for"] = await outstanding()
                if not account["waiting_for"]:
                    return
            show(account)
            await asyncio.sleep(_EVERY)
