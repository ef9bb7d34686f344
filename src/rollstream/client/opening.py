"""A run that is about to be opened, and how the blocking API opens one."""

from collections.abc import Awaitable, Callable, Generator
from typing import Any

from rollstream.client.run import AsyncRun, Run
from rollstream.util.bridge import BackgroundBridge


class Opening:
    """A run that `start_async` or `connect_async` is about to open.

    Await it to get the `AsyncRun`, or use it in `async with`, which also closes the run at the end.
    """

    def __init__(self, open_: Callable[[], Awaitable[AsyncRun]]) -> None:
        self._open = open_

    def __await__(self) -> Generator[Any, None, AsyncRun]:
        return self._open().__await__()

    async def __aenter__(self) -> AsyncRun:
        self._run = await self._open()
        return self._run

    async def __aexit__(self, *_: object) -> None:
        await self._run.close()


def open_blocking(opening: Opening) -> Run:
    """Open the run on a new background event loop, and return its blocking twin."""
    bridge = BackgroundBridge()
    try:
        return Run(bridge.run(opening.__aenter__()), bridge)
    except BaseException:
        bridge.close()
        raise
