"""The bridge by which code on any thread runs a coroutine on an event loop."""

import asyncio
import concurrent.futures
import os
import threading
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Any, TypeVar

from rollstream.errors import RollstreamError
from rollstream.util.aio import cancel

T = TypeVar("T")


class Bridge:
    """Runs coroutines on one event loop, by default the running one, for callers on any thread."""

    __slots__ = ("_calls", "_closed", "_loop")

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._loop, self._closed = loop or asyncio.get_running_loop(), False
        self._calls: set[concurrent.futures.Future[Any]] = set()

    @property
    def closed(self) -> bool:
        return self._closed

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Block until the coroutine has ended, and return its result."""
        future = self._submit(coroutine)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise self._closed_error() from None
        finally:
            future.cancel()  # After Ctrl-C, the work must not go on unseen.

    def call(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Return an awaitable to a caller on an event loop, and `run` the coroutine for any other.

        This lets one method serve both async and blocking workflows.
        """
        here = running_loop()
        if here is self._loop:
            return coroutine
        return asyncio.wrap_future(self._submit(coroutine)) if here else self.run(coroutine)

    def iterate(self, iterator: AsyncIterator[T]) -> Iterator[T]:
        """Yield the items of an async iterator, blocking for each."""

        async def advance() -> list[T]:
            try:
                return [await anext(iterator)]
            except StopAsyncIteration:
                return []

        while item := self.run(advance()):
            yield item[0]

    def close(self) -> None:
        """Cancel the calls from other threads that are running, and refuse later ones."""
        self._closed = True
        self.interrupt()

    def interrupt(self) -> None:
        """Cancel the calls from other threads that are running."""
        for future in list(self._calls):
            future.cancel()

    def _submit(self, coroutine: Coroutine[Any, Any, T]) -> "concurrent.futures.Future[T]":
        if not self._is_usable():
            coroutine.close()
            raise self._closed_error()
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        self._calls.add(future)
        future.add_done_callback(self._calls.discard)
        if self._closed:
            future.cancel()
        return future

    def _is_usable(self) -> bool:
        return not self._closed

    def _closed_error(self) -> BaseException:
        # asyncio's CancelledError gets past a workflow's `except Exception`, and that of concurrent.futures does not.
        return asyncio.CancelledError()


class BackgroundBridge(Bridge):
    """A bridge to a loop on a thread of its own. The blocking client uses it, which therefore works in a notebook."""

    def __init__(self) -> None:
        super().__init__(asyncio.new_event_loop())
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rollstream", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Cancel all that runs on the loop, and end its thread."""

        async def shut_down() -> None:
            await cancel(*asyncio.all_tasks() - {asyncio.current_task()})
            await self._loop.shutdown_asyncgens()

        if not self.closed:
            self.run(shut_down())
            super().close()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _is_usable(self) -> bool:
        return not self._closed and os.getpid() == self._pid

    def _closed_error(self) -> BaseException:
        return RollstreamError("this connection is closed, or was made before a fork: connect again")


def running_loop() -> asyncio.AbstractEventLoop | None:
    """Return the event loop that is running on this thread, if any."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
