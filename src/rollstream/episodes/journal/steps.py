"""Recorded steps: calls of a user's functions whose results go in the journal, so that a rerun does not repeat them."""

import asyncio
import inspect
import time
from collections.abc import Callable
from functools import partial, wraps
from types import MethodType
from typing import Any, TypeVar, overload

from rollstream.episodes.journal.entries import Began, Cancelled, Returned
from rollstream.episodes.journal.journal import CURRENT_SCOPE, Scope
from rollstream.episodes.journal.step_identity import name_of
from rollstream.episodes.journal.values import encode_error, encode_value, replay
from rollstream.errors import InputError, PermanentError
from rollstream.util import user_code
from rollstream.util.bridge import running_loop

F = TypeVar("F", bound=Callable[..., Any])

_Convert = Callable[[Any], Any] | None

_on_runner = False


def require_scope() -> None:
    """Refuse from now on a `once` function that this process calls outside any workflow, where no journal has it."""
    global _on_runner
    _on_runner = True


@overload
def recorded(tool: F, once: bool = False) -> F: ...
@overload
def recorded(*, once: bool = False) -> Callable[[F], F]: ...
def recorded(tool: Callable[..., Any] | None = None, once: bool = False) -> Any:
    """Mark a tool, so that each of its calls in a workflow is a [recorded step](episodes.md#recorded-steps).

    It also works as a decorator, with or without `once`. Outside a run the function is called as it is.

    Args:
        tool: A function or a method, blocking or async. To call a blocking one yourself in async code, await it.
        once: Whether a call must never run twice. If a crash interrupts one, the episode starts over.

    Returns:
        A function with the same name, docstring and parameters.
    """
    if tool is None:
        return partial(recorded, once=once)
    if not callable(tool):
        raise InputError(f"rs.recorded takes a function, not {tool!r:.80}")
    marked: Any = _mark(tool, once, None)
    marked._recorded = marked, tool, once
    return marked


def recording_content(function: Callable[..., Any], as_content: Callable[[Any], Any]) -> Callable[..., Any]:
    """Return a marked tool in a form that records what the model is shown, so that any result can be stored.

    Any other function is returned as it is.
    """
    if inspect.ismethod(function):
        return MethodType(recording_content(function.__func__, as_content), function.__self__)
    # A decorator around a marked function copies the attribute, and must not be skipped.
    marked, tool, once = getattr(function, "_recorded", (None, function, False))
    return _mark(tool, once, as_content) if marked is function else function


def _mark(tool: Callable[..., Any], once: bool, convert: _Convert) -> Callable[..., Any]:
    is_method = inspect.isfunction(tool) and next(iter(inspect.signature(tool).parameters), "") == "self"

    @wraps(tool)
    def blocking(*args: Any, **kwargs: Any) -> Any:
        bound, rest = (MethodType(tool, args[0]), args[1:]) if is_method and args else (tool, args)
        if scope := CURRENT_SCOPE.get():
            return run_step(scope, partial(bound, *rest, **kwargs), once, convert)
        if once and _on_runner:
            raise PermanentError(
                f"{name_of(tool)} is marked `once`, and was called outside a workflow's `run`, or on a thread that "
                "the workflow started: call it there through ctx.step, or start the thread with asyncio.to_thread"
            )
        return tool(*args, **kwargs)

    @wraps(tool)
    async def asynchronous(*args: Any, **kwargs: Any) -> Any:
        return await blocking(*args, **kwargs)

    return asynchronous if inspect.iscoroutinefunction(tool) else blocking


def run_step(scope: Scope, call: "partial[Any]", once: bool, convert: _Convert = None) -> Any:
    """Run a step or answer it from the journal. A caller on an event loop gets an awaitable."""
    step = _RecordedCall(scope, call, once, convert)
    return step.run() if running_loop() else step.run_blocking()


class _RecordedCall:
    """One call of a user's function. The function runs where its caller is, and the journal stays on the event loop."""

    def __init__(self, outer: Scope, call: "partial[Any]", once: bool, convert: _Convert) -> None:
        self._outer, self._call, self._once, self._convert = outer, call, once, convert
        self._journal, self._bridge = outer.journal, outer.journal.bridge
        self._identity = self._journal.identities.of(call, outer.key)
        self._key = b""
        self._began: float | None = None

    async def run(self) -> Any:
        try:
            if (data := await self._bridge.call(self._begin())) is None:
                try:
                    with Scope(self._journal, self._key, is_step=True):
                        value = await user_code.call(self._call)
                except Exception as error:
                    await self._bridge.call(self._end(encode_error(error)))
                    raise
                await self._bridge.call(self._end(data := self._encode(value)))
        except asyncio.CancelledError:
            await self._bridge.call(self._end(None))
            raise
        # The first run gets the stored form too, or a rerun would see other types than it did.
        return replay(data)

    def run_blocking(self) -> Any:
        if (data := self._bridge.run(self._begin())) is None:
            try:
                with Scope(self._journal, self._key, is_step=True):
                    value = user_code.call_blocking(self._call, self._bridge)
            except Exception as error:
                self._bridge.run(self._end(encode_error(error)))
                raise
            self._bridge.run(self._end(data := self._encode(value)))
        return replay(data)

    def _encode(self, value: Any) -> bytes:
        return encode_value(self._convert(value) if self._convert else value, name_of(self._call))

    async def _begin(self) -> bytes | None:
        """Return the step's result if the journal has it, and otherwise None once the step may run."""
        journal, name = self._journal, name_of(self._call)
        self._key = self._outer.next_key(self._identity.digest)
        record = journal.claim(self._key)
        if journal.identities.is_mixed_up(self._identity, in_journal=record is not None):
            await journal.start_over(f"its calls of {name} cannot be told apart: pass each a name as an argument")
        if not record:
            await journal.finish_replay()
        elif record.value is not None:
            return record.value
        elif record.cancelled:
            # To run it now would put its effect after those of the steps that followed it.
            await journal.await_cancellation(record.cancelled)
            await journal.start_over(f"its rerun did not cancel {name}, as the earlier attempt had")
        self._began = time.monotonic()
        journal.add(Began(self._key, self._outer.key, self._once))
        # The turn that asked for the effect is in this write. So is the fence, which stops a runner that was replaced.
        await journal.flush()
        return None

    async def _end(self, data: bytes | None) -> None:
        """Record the result of a step that has begun, or with None that it was cancelled."""
        if self._began is not None:
            seconds, self._began, scope = time.monotonic() - self._began, None, self._outer.key
            self._journal.add(
                Cancelled(self._key, scope, seconds) if data is None else Returned(self._key, scope, data)
            )
            self._journal.flush_soon()
