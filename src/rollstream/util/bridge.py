"""Lets blocking code call asyncio code, also where a loop is running already, as in a notebook."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Any, TypeVar

from rollstream.errors import RollstreamError
from rollstream.util.aio import cancel

T = TypeVar("T")


class Portal:
    def __init__(self) -> None:
        self._loop, self._pid = asyncio.new_event_loop(), os.getpid()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rollstream", daemon=True)
        self._thread.start()

    @property
    def closed(self) -> bool:
        return self._loop.is_closed()

    def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if self.closed or os.getpid() != self._pid:
            coroutine.close()
            raise RollstreamError("this connection is closed, or was made before a fork: connect again")
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, the work must not go on unseen.

    def iterate(self, iterator: AsyncIterator[T]) -> Iterator[T]:
        async def advance() -> list[T]:
            try:
                return [await anext(iterator)]
            except StopAsyncIteration:
                return []

        while item := self.call(advance()):
            yield item[0]

    def close(self) -> None:
        async def wind_down() -> None:
            await cancel(*asyncio.all_tasks() - {asyncio.current_task()})
            await self._loop.shutdown_asyncgens()

        if not self.closed:
            self.call(wind_down())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
