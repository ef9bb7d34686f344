"""Keeps a run in view for as long as someone looks, while it starts, stops and starts again."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NoReturn

from rollstream.config import Config
from rollstream.errors import RollstreamError
from rollstream.stack.folder import in_use
from rollstream.stack.open_run import OpenRun, open_run
from rollstream.util.aio import race

_LOOK_EVERY = 1.0
_PATIENCE = 5.0


async def follow(
    config: Config, look: Callable[[OpenRun], Awaitable[None]], lost: Callable[[RollstreamError], None]
) -> NoReturn:
    """Runs `look` on each visit until the run starts or stops. `lost` hears why there is nothing to look at."""
    while True:
        try:
            async with open_run(config) as run:
                run.store.client.retry_timeout = _PATIENCE
                await race(look(run), _until_changed(config, run))
        except RollstreamError as error:
            lost(error)
            await asyncio.sleep(_LOOK_EVERY)


async def _until_changed(config: Config, run: OpenRun) -> None:
    while config.redis != "embedded" or run.stopped != in_use(config.dir):
        await asyncio.sleep(_LOOK_EVERY)
