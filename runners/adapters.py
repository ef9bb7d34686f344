"""The forms that a workflow may take, behind one way to call it: a coroutine, a blocking function, a class."""

import inspect
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from rollstream.errors import InputError, PermanentError, describe
from rollstream.util.aio import OwnThread, in_thread
from rollstream.wire import Task
from rollstream.workflows.context import Context

log = logging.getLogger(__name__)

Adapter = Callable[[Task, Context, dict[str, Any]], Awaitable[Any]]


def adapt(spec: str, code: Any) -> Adapter:
    if inspect.isclass(code):
        if not callable(run := getattr(code, "run", None)):
            raise InputError(f"workflow {spec!r} is a class with no method run(self, task, ctx)")
        _check(spec, code, (), "must be made with no arguments")
        _check(spec, run, (None,) * 3, "must have run(self, task, ctx)", partly=True)
        return InstancePool(code)
    if not callable(code):
        raise InputError(f"workflow {spec!r} is neither a function nor a class")
    _check(spec, code, (None,) * 2, "must take (task, ctx)", partly=True)

    def call(task: Task, ctx: Context, args: dict[str, Any]) -> Awaitable[Any]:
        _check_args(code, (task, ctx), args)
        return invoke(partial(code, task, ctx, **args), interrupt=ctx._bridge.close)

    def call_coroutine(task: Task, ctx: Context, args: dict[str, Any]) -> Awaitable[Any]:
        try:
            coroutine: Awaitable[Any] = code(task, ctx, **args)
        except TypeError:
            _check_args(code, (task, ctx), args)
            raise
        return coroutine

    return call_coroutine if inspect.iscoroutinefunction(code) else call


async def invoke(
    function: Callable[[], Any], thread: OwnThread | None = None, interrupt: Callable[[], None] | None = None
) -> Any:
    """Await a coroutine function, and keep any other off the event loop."""
    if inspect.iscoroutinefunction(function):
        return await function()
    result = await (thread.call if thread else in_thread)(function, interrupt)
    return await result if inspect.isawaitable(result) else result  # A plain decorator hides an `async def`.


class InstancePool:
    """A class's instances, each running one sample at a time. One whose sample failed is closed, not used again."""

    def __init__(self, cls: type[Any]) -> None:
        self._class = cls
        self._idle: list[tuple[Any, OwnThread]] = []

    async def __call__(self, task: Task, ctx: Context, args: dict[str, Any]) -> Any:
        _check_args(self._class.run, (None, task, ctx), args)
        # All its blocking methods run on the thread that made it, as SQLite and browser drivers demand.
        instance: Any
        instance, thread = self._idle.pop() if self._idle else (None, OwnThread())

        def make() -> None:
            nonlocal instance  # So that it is closed even if the deadline passes meanwhile.
            instance = self._class()

        try:
            if instance is None:
                await thread.call(make)
                await _optional(instance, "setup", thread)
            else:
                await _optional(instance, "reset", thread)
            result = await invoke(partial(instance.run, task, ctx, **args), thread, ctx._bridge.close)
        except BaseException:
            await _dispose(instance, thread)
            raise
        self._idle.append((instance, thread))
        return result

    async def close(self) -> None:
        while self._idle:
            await _dispose(*self._idle.pop())


async def _optional(instance: Any, method: str, thread: OwnThread) -> None:
    if hasattr(instance, method):
        await invoke(getattr(instance, method), thread)


async def _dispose(instance: Any, thread: OwnThread) -> None:
    try:
        await _optional(instance, "close", thread)
    except Exception as error:
        log.warning("%s.close failed: %s", type(instance).__name__, describe(error))
    finally:
        thread.close()


def _check(spec: str, code: Any, given: tuple[None, ...], rule: str, partly: bool = False) -> None:
    try:
        signature = inspect.signature(code)
        (signature.bind_partial if partly else signature.bind)(*given)
    except TypeError:
        raise InputError(f"workflow {spec!r} {rule}") from None


def _check_args(code: Any, given: tuple[Any, ...], args: dict[str, Any]) -> None:
    try:
        inspect.signature(code).bind(*given, **args)
    except TypeError as error:
        raise PermanentError(f"the task's workflow_args do not fit its workflow: {error}") from None
