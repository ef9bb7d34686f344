"""Adapters that give one calling convention to every kind of workflow: a coroutine, a blocking function, a class."""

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
    """Return the adapter for a loaded workflow. Raises InputError, naming `spec`, if its signature cannot work."""
    if inspect.isclass(code):
        if not callable(run := getattr(code, "run", None)):
            raise InputError(f"workflow {spec!r} is a class with no method run(self, task, ctx)")
        if not _accepts(code, ()):
            raise InputError(f"workflow {spec!r} must be made with no arguments")
        if not _accepts(run, (None,) * 3, allow_more=True):
            raise InputError(f"workflow {spec!r} must have run(self, task, ctx)")
        return InstancePool(code)
    if not callable(code):
        raise InputError(f"workflow {spec!r} is neither a function nor a class")
    if not _accepts(code, (None,) * 2, allow_more=True):
        raise InputError(f"workflow {spec!r} must take (task, ctx)")
    needs_args, is_async = not _accepts(code, (None,) * 2), inspect.iscoroutinefunction(code)

    async def call(task: Task, ctx: Context, args: dict[str, Any]) -> Any:
        if args or needs_args:
            _check_args(code, (task, ctx), args)
        with ctx._sampler.root:
            if is_async:
                return await code(task, ctx, **args)
            return await user_code.call(partial(code, task, ctx, **args), on_cancel=ctx._bridge.close)

    return call


class InstancePool:
    """The adapter of a class workflow: a pool of instances, each of which runs one sample at a time.

    An instance whose sample failed is closed and not used again.
    """

    def __init__(self, cls: type[Any]) -> None:
        self._class = cls
        self._idle: list[tuple[Any, UserThread]] = []

    async def __call__(self, task: Task, ctx: Context, args: dict[str, Any]) -> Any:
        _check_args(self._class.run, (None, task, ctx), args)
        # All of an instance's blocking methods run on the thread that made it, as SQLite and browser drivers demand.
        instance: Any
        instance, thread = self._idle.pop() if self._idle else (None, UserThread())

        def make() -> None:
            nonlocal instance  # The thread assigns it, so that it is closed even if the deadline passes meanwhile.
            instance = self._class()

        try:
            if instance is None:
                await user_code.call(make, thread=thread)
                await _call_if_defined(instance, "setup", thread)
            else:
                await _call_if_defined(instance, "reset", thread)
            # The set-up is outside the journal's scope, since not every attempt has one.
            with ctx._sampler.root:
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


async def _call_if_defined(instance: Any, method: str, thread: UserThread) -> None:
    if hasattr(instance, method):
        await user_code.call(getattr(instance, method), thread=thread)


async def _dispose(instance: Any, thread: UserThread) -> None:
    try:
        await _call_if_defined(instance, "close", thread)
    except Exception as error:
        log.warning("%s.close failed: %s", type(instance).__name__, describe(error))
    finally:
        thread.close()


def _accepts(code: Any, given: tuple[None, ...], allow_more: bool = False) -> bool:
    """Return whether `code` can be called with these arguments. With `allow_more`, it may need further ones."""
    try:
        signature = inspect.signature(code)
        (signature.bind_partial if allow_more else signature.bind)(*given)
    except TypeError:
        return False
    return True


def _check_args(code: Any, given: tuple[Any, ...], args: dict[str, Any]) -> None:
    """Raise PermanentError unless a task's `workflow_args` fit the workflow's signature."""
    try:
        inspect.signature(code).bind(*given, **args)
    except TypeError as error:
        raise PermanentError(f"the task's workflow_args do not fit its workflow: {error}") from None
