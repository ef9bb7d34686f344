"""Memory settings for processes that make and drop thousands of objects and buffers a second."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_memory() -> None:
    """Make garbage collections rarer, and have glibc keep freed memory for reuse."""
    # By default a collection comes every 700 objects, which is every dozen samples. This is more than a busy runner's
    # slots hold, since a collection that finds them all alive frees nothing.
    gc.set_threshold(50_000, 10, 10)
    if sys.platform == "linux":
        with suppress(AttributeError):
            # By default glibc hands each batch's buffers back to the kernel, and pays a page fault for every 4 KiB of
            # the next batch.
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            libc.mallopt(_M_TRIM_THRESHOLD, 64 << 20)


@contextmanager
def gc_paused() -> Iterator[None]:
    """Put off garbage collections while a block makes many objects that will stay alive. It must not await.

    This is for a user's process, whose settings are not ours to change, and whose full collections take long.
    """
    # Only a block that will enable it again may disable it, since blocks in two threads can overlap.
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
