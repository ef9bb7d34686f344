"""Polls the status of a stack that this command has started, and shows its progress."""

import asyncio
from collections.abc import Awaitable, Callable

from rollstream.cli.display.pace import Pace
from rollstream.cli.display.progress import progress
from rollstream.errors import RollstreamError
from rollstream.monitoring.status import RunStatus, status
from rollstream.store import Store

_POLL_INTERVAL = 0.5


async def track(store: Store, pace: Pace, outstanding: Callable[[], Awaitable[str | None]] | None = None) -> None:
    """Show progress until cancelled, and raise if the run fails.

    If given, `outstanding` says what is still awaited after the last task is done, and this returns once nothing is.
    It then also returns if the circuit breaker has left nothing to run, so that a broken run holds no GPU.
    """
    with progress(pace) as show:
        while True:
            current = await status(store)
            if current["error"]:
                raise RollstreamError(current["error"])
            if _lacks_tokenizer(current):
                current |= {"state": "starting", "waiting_for": "the runners are loading the tokenizer"}
            pace.update(current)
            if outstanding and current["breaker"] and current["queued"] == current["pending"]:
                return
            if outstanding and current["ended"] and not current["pending"]:
                current["waiting_for"] = await outstanding()
                if not current["waiting_for"]:
                    return
            show(current)
            await asyncio.sleep(_POLL_INTERVAL)


def _lacks_tokenizer(current: RunStatus) -> bool:
    """Return whether the run is waiting only for its runners to load a tokenizer.

    A runner counts as up before it can take work: it connects to an engine only once it has that model's tokenizer.
    """
    runners = [process["detail"] for process in current["processes"] if process["role"] == "runner"]
    reached = any(all(runner["engines"].values()) for runner in runners if "engines" in runner)
    engines_up = current["engines"]["healthy"] == current["engines"]["count"]
    return current["state"] == "running" and current["queued"] == current["pending"] and engines_up and not reached
