"""Keeps an eye on a stack that this command has started."""

import asyncio
from collections.abc import Awaitable, Callable

from rollstream.cli.display.pace import Pace
from rollstream.cli.display.progress import progress
from rollstream.errors import RollstreamError
from rollstream.monitoring.status import RunStatus, status
from rollstream.store import Store

_EVERY = 0.5


async def track(store: Store, pace: Pace, outstanding: Callable[[], Awaitable[str | None]] | None = None) -> None:
    """Shows progress, and raises if the run fails.

    With `outstanding`, which says what is left once the last task is done, it returns when nothing is.
    """
    with progress(pace) as show:
        while True:
            account = await status(store)
            if account["error"]:
                raise RollstreamError(account["error"])
            if _lacks_tokenizer(account):
                account |= {"state": "starting", "waiting_for": "the runners are loading the tokenizer"}
            pace.update(account)
            if outstanding and account["ended"] and not account["pending"]:
                account["waiting_for"] = await outstanding()
                if not account["waiting_for"]:
                    return
            show(account)
            await asyncio.sleep(_EVERY)


def _lacks_tokenizer(account: RunStatus) -> bool:
    """A runner counts as up before it can take work: it reaches an engine only once it has that model's tokenizer."""
    runners = [process["detail"] for process in account["processes"] if process["role"] == "runner"]
    reached = any(all(runner["engines"].values()) for runner in runners if "engines" in runner)
    engines_up = account["engines"]["healthy"] == account["engines"]["count"]
    return account["state"] == "running" and account["queued"] == account["pending"] and engines_up and not reached
