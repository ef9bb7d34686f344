"""asyncio helpers that race and cancel tasks, with errors that stay as they were raised."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")

_finishing: set["asyncio.Task[None]"] = set()


async def race(*awaitables: Awaitable[T]) -> T:
    """Return or raise as the first awaitable to end does, once the others have been cancelled."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        return next(task for task in tasks if task in done).result()
    finally:
        await cancel(*tasks)


async def cancel(*tasks: "asyncio.Future[T]") -> None:
    """Cancel tasks and wait until they have ended.

    It cancels repeatedly, since a library that gets a cancellation and a reply at once may swallow the cancellation.
    """
    pending = {task for task in tasks if not task.done()}
    while pending:
        for task in pending:
            task.cancel()
        try:
            _, pending = await asyncio.wait(pending, timeout=1)
        except asyncio.CancelledError:
            # A caller that is itself cancelled here must not leave the tasks running for good.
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
