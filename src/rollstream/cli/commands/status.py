"""The arguments and help of `rollstream status`, which `handlers/status.py` implements."""

from typing import Annotated

import typer

from rollstream.cli.arguments import ConfigFile, Json, Overrides, read_config


def status(
    config: ConfigFile,
    overrides: Overrides = None,
    batch: Annotated[str | None, typer.Option(metavar="ID", help="Say what this batch waits for.")] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date until Ctrl-C.")] = False,
    as_json: Json = False,
) -> None:
    """Show what a run is waiting for, its ledger and its processes. Works on a stopped run too."""
    import asyncio

    from rollstream.cli.handlers import status
    from rollstream.cli.interrupt import until_interrupted

    if watch:
        until_interrupted(status.watch(read_config(config, overrides), batch, as_json))
    else:
        asyncio.run(status.once(read_config(config, overrides), batch, as_json))


def register(app: typer.Typer) -> None:
    app.command()(status)
