"""`status`, once or live."""

import asyncio
import json

from rich.console import Console
from rich.live import Live
from rich.text import Text

from rollstream.cli.display.report import report
from rollstream.config import Config
from rollstream.errors import InputError, RollstreamError
from rollstream.monitoring.status import status
from rollstream.stack.follow import follow
from rollstream.stack.open_run import OpenRun, open_run
from rollstream.util.logs import printable, redact

_EVERY = 1.0


async def once(config: Config, batch: str | None, as_json: bool) -> None:
    async with open_run(config) as run:
        if batch is not None and not await run.store.batches.get(batch):
            raise InputError(f"there is no batch {batch!r}")
        print(await _text(run, batch, as_json))


async def watch(config: Config, batch: str | None, as_json: bool) -> None:
    """Redraws a terminal. Anything else gets a report, or a line of JSON, whenever it differs from the last."""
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

        async def look(run: OpenRun) -> None:
            while True:
                show(await _text(run, batch, as_json))
                await asyncio.sleep(_EVERY)

        def lost(error: RollstreamError) -> None:
            why = redact(str(error))
            show(json.dumps({"name": config.name, "error": why}) if as_json else printable(f"{config.name}: {why}"))

        await follow(config, look, lost)


async def _text(run: OpenRun, batch: str | None, as_json: bool) -> str:
    account = await status(run.store, stopped=run.stopped, batch=batch)
    return json.dumps(account) if as_json else report(account)
