"""The one way for async code to call users' functions: workflows, tools, rewards, operators, hooks and runner calls.

A function may be a coroutine function, a blocking one, or a blocking one that returns an awaitable, as an `async def`
behind a plain decorator does. Its `sys.exit()` reaches the caller as SystemExit, which a workflow's `except Exception`
does not swallow.
"""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from contextvars import ContextVar
from queue import SimpleQueue
from typing import Any, TypeVar

from rollstream.errors import RollstreamError
from rollstream.util.aio import cancel
from rollstream.util.bridge import Bridge

T = TypeVar("T")

_passed: list[ContextVar[Any]] = []


def pass_to_threads(variable: ContextVar[Any]) -> None:
    """Have blocking code see its caller's value of a variable.

    All other variables are the thread's own, since what a class's `setup` sets there must last until its `run`.
    """
    _passed.append(variable)


class UserThread:
    """A thread for users' blocking code, which may hang: it is in no pool, and does not keep its process alive."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        threading.Thread(target=self._work, name="rollstream-user", daemon=True).start()

    async def call(self, function: Callable[[], T], on_cancel: Callable[[], None] | None = None) -> T:
        """Run a blocking function on this thread, and return its result.

        Nothing can stop a thread, so a cancelled call runs `on_cancel` and then waits until `function` ends. That way
        whoever cancelled sees that it is stuck. A second cancellation leaves the thread behind.
        """
        loop, passed = asyncio.get_running_loop(), [(variable, variable.get()) for variable in _passed]
        ended: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

        def job() -> None:
            outcome: tuple[Any, BaseException | None]
            tokens = [variable.set(value) for variable, value in passed]
            try:
                outcome = function(), None
            except BaseException as error:
                outcome = None, error
            for token in tokens:
                token.var.reset(token)
            with suppress(RuntimeError):  # The loop has closed meanwhile.
                loop.call_soon_threadsafe(ended.set_result, outcome)

        self._jobs.put(job)
        try:
            result: T
            result, error = await asyncio.shield(ended)
        except asyncio.CancelledError:
            if on_cancel:
                on_cancel()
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


async def call(
    function: Callable[[], Any],
    *,
    thread: UserThread | None = None,
    on_event_loop: bool = False,
    on_cancel: Callable[[], None] | None = None,
) -> Any:
    """Call a function from an event loop, and return its result.

    Args:
        function: The user's function, with its arguments bound.
        thread: Where a blocking function runs. By default it gets a new thread, since the loop is shared.
        on_event_loop: Run a blocking function on the loop itself.
        on_cancel: Called if the call is cancelled while its thread runs, to make the function return.
    """
    if on_event_loop or inspect.iscoroutinefunction(function):
        result = function()
    else:
        with nullcontext(thread) if thread else closing(UserThread()) as chosen:
            result = await chosen.call(function, on_cancel)
    return await result if inspect.isawaitable(result) else result


async def call_with_timeout(function: Callable[[], Any], seconds: float) -> Any:
    """`call` a function, and raise RollstreamError if it takes longer than `seconds` or calls `sys.exit()`."""
    running: list[int] = []

    def tracked() -> Any:
        running.append(threading.get_ident())
        try:
            return function()
        finally:
            running.clear()

    def interrupt() -> None:
        # The exception ends a loop in Python, which would take a core for good. It cannot end a call into C.
        for thread in list(running):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))

    async def run() -> Any:
        try:
            return await call(function if inspect.iscoroutinefunction(function) else tracked, on_cancel=interrupt)
        except SystemExit as error:  # If it left a task, it would stop the event loop.
            raise RollstreamError(f"it called sys.exit({error.code!r})") from error

    task = asyncio.create_task(run())
    try:
        await asyncio.wait([task], timeout=seconds)
        if not task.done():
            raise RollstreamError(f"timed out after {seconds:g} s")
        if task.cancelled():
            raise RollstreamError("it raised CancelledError")
        return task.result()
    finally:
        await cancel(task)


def call_blocking(function: Callable[[], Any], bridge: Bridge | None = None) -> Any:
    """Call a function on this thread, which has no event loop. A coroutine runs through `bridge`, or on a new loop."""
    result = function()
    return (bridge.run if bridge else asyncio.run)(result) if inspect.iscoroutine(result) else result
