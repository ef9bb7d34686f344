"""Keeps a run open for `status --watch` and the dashboard, while it starts, stops and starts again."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NoReturn

from rollstream.config import Config
from rollstream.errors import RollstreamError
from rollstream.stack.folder import in_use
from rollstream.stack.liveness import redis_report
from rollstream.stack.open_run import OpenRun, open_run
from rollstream.util.aio import race

_POLL_INTERVAL = 1.0
_RETRY_TIMEOUT = 5.0


async def follow(
    config: Config, watch: Callable[[OpenRun], Awaitable[None]], on_error: Callable[[RollstreamError], None]
) -> NoReturn:
    """Open the run and call `watch` on it, and do so again whenever the run starts or stops.

    While the run cannot be opened or read, `on_error` is called with the reason.
    """

    async def open_and_watch() -> None:
        async with open_run(config) as run:
            run.store.client.retry_timeout = _RETRY_TIMEOUT
            await race(watch(run), _until_changed(config, run))

    while True:
        try:
            await race(open_and_watch(), redis_report.until_silent(config))
        except RollstreamError as error:
            on_error(error)
            await asyncio.sleep(_POLL_INTERVAL)


async def _until_changed(config: Config, run: OpenRun) -> None:
    """Wait until a stopped run starts, or a live one stops. Only the embedded Redis needs reopening then."""
    while config.redis != "embedded" or run.stopped != in_use(config.dir):
        await asyncio.sleep(_POLL_INTERVAL)
