"""A service's side of its liveness: it answers probes, and logs its threads' stacks before it is killed."""

import asyncio
import faulthandler
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from rollstream.stack.liveness import probe
from rollstream.stack.liveness.watchdog import STACK_DUMP_SIGNAL
from rollstream.util.aio import cancel


def probe_socket() -> Path | None:
    """Return where this process is to answer probes, if anywhere, and keep that from the processes that it starts."""
    path = os.environ.pop(probe.VARIABLE, None)
    # A command that someone runs in a service's container has the variable too.
    return Path(path) if path and not probe.is_taken(Path(path)) else None


@asynccontextmanager
async def answering(path: Path | None, has_started: Callable[[], bool] = lambda: True) -> AsyncIterator[None]:
    """Answer probes at `path` from this event loop, for the length of a block."""
    if not path:
        yield
        return

    async def answer() -> bytes:
        return probe.READY if has_started() else probe.STARTING

    faulthandler.register(STACK_DUMP_SIGNAL, file=2)
    with probe.listen(path) as server:
        task = asyncio.create_task(probe.answer_probes(server, answer))
        try:
            yield
        finally:
            await cancel(task)
