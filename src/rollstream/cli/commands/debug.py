"""The arguments and help of `rollstream debug`, which `handlers/debug.py` implements."""

from typing import Annotated

import typer

from rollstream.cli.arguments import ConfigFile, Overrides, read_config


def debug(
    config: ConfigFile,
    overrides: Overrides = None,
    task: Annotated[
        str | None, typer.Option(help="The id of a task in the config's files. By default, the first.")
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="Use this prompt instead of a task from the files.")] = None,
    reference: Annotated[str | None, typer.Option(help="The reference for --prompt.")] = None,
) -> None:
    """Run one task here, with no Redis or Ray, and show its tokens, rewards and advantages. Breakpoints work."""
    import asyncio

    from rollstream.cli.handlers.debug import pick_task, run_here

    loaded = read_config(config, overrides)
    asyncio.run(run_here(loaded, pick_task(loaded, task, prompt, reference)))


def register(app: typer.Typer) -> None:
    app.command()(debug)
