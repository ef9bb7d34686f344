"""The forms that a workflow may take, behind one way to call it: a coroutine, a blocking function, a class."""

import inspect
import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from rollstream.errors import InputError, PermanentError, describe
from rollstream.util import user_code
from rollstream.util.user_code import UserThread
from rollstream.wire import Task
from rollstream.workflows.context import Context

log = logging.getLogger(__name__)

Adapter = Callable[[Task, Context, dict[str, Any]], Awaitable[Any]]


def adapt(spec: str, code: Any) -> Adapter:
    if inspect.isclass(code):
        if not callable(run := getattr(code, "run", None)):
            raise InputError(f"workflow {spec!r} is a class with no method run(self, task, ctx)")
        if not _takes(code, ()):
            raise InputError(f"workflow {spec!r} must be made with no arguments")
        if not _takes(run, (None,) * 3, partly=True):
            raise InputError(f"workflow {spec!r} must have run(self, task, ctx)")
        return InstancePool(code)
    if not callable(code):
        raise InputError(f"workflow {spec!r} is neither a function nor a class")
    if not _takes(code, (None,) * 2, partly=True):
        raise InputError(f"workflow {spec!r} must take (task, ctx)")
    needs_args = not _takes(code, (None,) * 2)

    def call(task: Task, ctx: Context, args: dict[str, Any]) -> Awaitable[Any]:
        if args or needs_args:
            _check_args(code, (task, ctx), args)
        return user_code.call(partial(code, task, ctx, **args), on_cancel=ctx._bridge.close)

    return call


class InstancePool:
    """A class's instances, each running one sample at a time. One whose sample failed is closed, not used again."""

    def __init__(self, cls: type[Any]) -> None:
        self._class = cls
        self._idle: list[tuple[Any, UserThread]] = []

    async def __call__(self, task: Task, ctx: Context, args: dict[str, Any]) -> Any:
        _check_args(self._class.run, (None, task, ctx), args)
        # All its blocking methods run on the thread that made it, as SQLite and browser drivers demand.
        instance: Any
        instance, thread = self._idle.pop() if self._idle else (None, UserThread())

        def make() -> None:
            nonlocal instance  # So that it is closed even if the deadline passes meanwhile.
            instance = self._class()

        try:
            if instance is None:
                await user_code.call(make, thread=thread)
                await _optional(instance, "setup", thread)
            else:
                await _optional(instance, "reset", thread)
            result = await user_code.call(
                partial(instance.run, task, ctx, **args), thread=thread, on_cancel=ctx._bridge.close
            )
        except BaseException:
            await _dispose(instance, thread)
            raise
        self._idle.append((instance, thread))
        return result

    async def close(self) -> None:
        while self._idle:
            await _dispose(*self._idle.pop())


async def _optional(instance: Any, method: str, thread: UserThread) -> None:
    if hasattr(instance, method):
        await user_code.call(getattr(instance, method), thread=thread)


async def _dispose(instance: Any, thread: UserThread) -> None:
    try:
        await _optional(instance, "close", thread)
    except Exception as error:
        log.warning("%s.close failed: %s", type(instance).__name__, describe(error))
    finally:
        thread.close()


def _takes(code: Any, given: tuple[None, ...], partly: bool = False) -> bool:
    """Return whether `code` can be called with these arguments. With `partly`, it may need further ones."""
    try:
        signature = inspect.signature(code)
        (signature.bind_partial if partly else signature.bind)(*given)
    except TypeError:
        return False
    return True


def _check_args(code: Any, given: tuple[Any, ...], args: dict[str, Any]) -> None:
    try:
        inspect.signature(code).bind(*given, **args)
    except TypeError as error:
        raise PermanentError(f"the task's workflow_args do not fit its workflow: {error}") from None
