"""A limit on the bytes that concurrent tasks hold."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


class ByteBudget:
    """Lets tasks start, in turn, while less than `limit` is held. So one task of any size can always start."""

    def __init__(self, limit: int) -> None:
        self._limit, self._held = limit, 0
        self._turn, self._freed = asyncio.Lock(), asyncio.Event()

    async def wait_for_room(self) -> None:
        """Return once there is room. Enter `holding` before the next `await`, or another task takes the same room."""
        async with self._turn:
            while self._held >= self._limit:
                self._freed.clear()
                await self._freed.wait()

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        self._held += size
        try:
            yield
        finally:
            self._held -= size
            self._freed.set()
