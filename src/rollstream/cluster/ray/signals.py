"""Handles SIGTERM inside a Ray actor, whose own handler would end it on the spot."""

import ctypes
import signal
from collections.abc import Callable

_PendingCall = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_kept_alive: list[object] = []


def on_sigterm(handle: Callable[[], None]) -> None:
    """Install a SIGTERM handler from any thread.

    Only the main thread may set a handler, and an async actor runs in another, so this asks the interpreter to set it.
    """

    def install(_: object) -> int:
        signal.signal(signal.SIGTERM, lambda *_: handle())
        return 0

    _kept_alive.append(callback := _PendingCall(install))
    ctypes.pythonapi.Py_AddPendingCall(callback, None)
