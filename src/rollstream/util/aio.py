"""Running coroutines and blocking code side by side, with errors that stay as they were raised."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_finishing: set["asyncio.Task[None]"] = set()


async def race(*awaitables: Awaitable[T]) -> T:
    """Return or raise as the first to end does, once the others have been cancelled."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        await cancel(*tasks)


async def cancel(*tasks: "asyncio.Future[T]") -> None:
    """Cancel until it takes: a library that meets a cancellation and a reply at once may swallow the first."""
    pending = {task for task in tasks if not task.done()}
    while pending:
        for task in pending:
            task.cancel()
        try:
            _, pending = await asyncio.wait(pending, timeout=1)
        except asyncio.CancelledError:
            # Whoever is cancelled while cancelling must not leave the others running for good.
            _finishing.add(rest := asyncio.create_task(cancel(*tasks)))
            rest.add_done_callback(_finishing.discard)
            raise
    for task in tasks:
        if not task.cancelled():
            task.exception()


async def wait_for(event: asyncio.Event, seconds: float) -> None:
    """Wait until the event is set or the time is up, and clear it."""
    timer = asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
    event.clear()


class OwnThread:
    """A thread for users' blocking code, which may hang: it is in no pool, and does not keep its process alive."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        threading.Thread(target=self._work, name="rollstream-user", daemon=True).start()

    async def call(self, function: Callable[[], T], interrupt: Callable[[], None] | None = None) -> T:
        """Nothing can stop a thread, so once cancelled this calls `interrupt` and waits on until `function` ends.

        That way whoever cancelled sees that it is stuck. A second cancellation leaves the thread behind.
        """
        loop = asyncio.get_running_loop()
        ended: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

        def job() -> None:
            outcome: tuple[Any, BaseException | None]
            try:
                outcome = function(), None
            except BaseException as error:
                outcome = None, error
            with suppress(RuntimeError):  # The loop has closed meanwhile.
                loop.call_soon_threadsafe(ended.set_result, outcome)

        self._jobs.put(job)
        try:
            result: T
            result, error = await asyncio.shield(ended)
        except asyncio.CancelledError:
            if interrupt:
                interrupt()
            await asyncio.shield(ended)
            raise
        if error:
            raise error
        return result

    def close(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            job()


async def in_thread(function: Callable[[], T], interrupt: Callable[[], None] | None = None) -> T:
    """One `OwnThread.call`, on a thread that ends with it."""
    thread = OwnThread()
    try:
        return await thread.call(function, interrupt)
    finally:
        thread.close()


class Bridge:
    """Lets one method serve async and blocking callers, by running its coroutine on the loop that made the bridge."""

    __slots__ = ("_calls", "_closed", "_loop")

    def __init__(self) -> None:
        self._loop, self._closed = asyncio.get_running_loop(), False
        self._calls: set[concurrent.futures.Future[Any]] = set()

    def call(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """On an event loop, returns an awaitable. Anywhere else, blocks and returns the result."""
        here = running_loop()
        if here is self._loop:
            return coroutine
        if self._closed:
            coroutine.close()
            raise asyncio.CancelledError
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        self._calls.add(future)
        future.add_done_callback(self._calls.discard)
        if self._closed:
            future.cancel()
        if here:
            return asyncio.wrap_future(future)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise asyncio.CancelledError from None  # Unlike the other, it passes a user's `except Exception`.

    def close(self) -> None:
        """Calls from other threads, running or yet to come, raise CancelledError."""
        self._closed = True
        for future in list(self._calls):
            future.cancel()


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
