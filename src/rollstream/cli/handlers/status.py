"""Implements `rollstream status`, with and without `--watch`."""

import asyncio
import json
from collections.abc import Callable

from rich.console import Console
from rich.live import Live
from rich.text import Text

from rollstream.cli.display.report import report
from rollstream.config import Config
from rollstream.errors import DamagedError, InputError, RollstreamError
from rollstream.monitoring.status import status
from rollstream.stack.follow import follow
from rollstream.stack.liveness.redis_report import RedisSilentError, until_silent
from rollstream.stack.open_run import OpenRun, open_run
from rollstream.store.log.archive import Archive
from rollstream.util.aio import race
from rollstream.util.logs import printable, redact

_POLL_INTERVAL = 1.0


async def once(config: Config, batch: str | None, as_json: bool) -> None:
    async def read() -> str:
        async with open_run(config) as run:
            if batch is not None and not await run.store.batches.get(batch):
                raise InputError(f"there is no batch {batch!r}")
            return await _text(run, batch, as_json, Archive(config.dir).check_all_files)

    try:
        print(await race(read(), until_silent(config)))
    except RedisSilentError as error:
        print(_without_redis(config, str(error), as_json))


async def watch(config: Config, batch: str | None, as_json: bool) -> None:
    """Show the status until cancelled.

    A terminal is redrawn. Any other output gets a report, or a line of JSON, whenever that differs from the last one.
    """
    console, last = Console(), ""
    redraw = console.is_terminal and not as_json
    with Live(console=console, auto_refresh=False, redirect_stdout=False) as live:

        def show(text: str) -> None:
            nonlocal last
            if redraw:
                live.update(Text(text), refresh=True)
            elif text != last:
                print(text, end="\n" if as_json else "\n\n", flush=True)
            last = text

        async def poll(run: OpenRun) -> None:
            while True:
                show(await _text(run, batch, as_json, Archive(config.dir).check_files))
                await asyncio.sleep(_POLL_INTERVAL)

        def show_error(error: RollstreamError) -> None:
            why = redact(str(error))
            if isinstance(error, RedisSilentError):
                show(_without_redis(config, why, as_json))
            else:
                show(json.dumps({"name": config.name, "error": why}) if as_json else printable(f"{config.name}: {why}"))

        await follow(config, poll, show_error)


def _without_redis(config: Config, why: str, as_json: bool) -> str:
    """Return all that can be said of a run whose Redis is silent."""
    fields = {"name": config.name, "state": "stalled", "waiting_for": why, "error": None, "stopped": False}
    return json.dumps(fields) if as_json else printable(f"{config.name}: {why}")


async def _text(run: OpenRun, batch: str | None, as_json: bool, check_archive: Callable[[], None]) -> str:
    """Return the status. A live run is done only if `check_archive` passes. Opening a stopped one has checked it."""
    current = await status(run.store, stopped=run.stopped, batch=batch)
    if current["state"] == "done" and not run.stopped:
        try:
            await asyncio.to_thread(check_archive)
        except DamagedError as error:
            current |= {"state": "failed", "waiting_for": str(error), "error": str(error)}
    return json.dumps(current) if as_json else report(current)
