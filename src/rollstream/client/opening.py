"""The two ways to hold a run that is being opened."""

from collections.abc import Awaitable, Callable, Generator
from typing import Any

from rollstream.client.run import AsyncRun, Run
from rollstream.util.bridge import BackgroundBridge


class Opening:
    """Await it, or use it in `async with`."""

    def __init__(self, open_: Callable[[], Awaitable[AsyncRun]]) -> None:
        self._open = open_

    def __await__(self) -> Generator[Any, None, AsyncRun]:
        return self._open().__await__()

    async def __aenter__(self) -> AsyncRun:
        self._run = await self._open()
        return self._run

    async def __aexit__(self, *_: object) -> None:
        await self._run.close()


def blocking(opening: Opening) -> Run:
    bridge = BackgroundBridge()
    try:
        return Run(bridge.run(opening.__aenter__()), bridge)
    except BaseException:
        bridge.close()
        raise
