"""The arguments and help of `rollstream dead list`, `show` and `retry`, which `handlers/dead.py` implements."""

from typing import Annotated

import typer

from rollstream.cli.arguments import ConfigFile, Json, Overrides, read_config

BatchOption = Annotated[str | None, typer.Option(help="Only tasks of this batch.")]


def list_(config: ConfigFile, overrides: Overrides = None, batch: BatchOption = None, as_json: Json = False) -> None:
    """List the dead tasks, each with its reason."""
    import asyncio

    from rollstream.cli.handlers import dead

    asyncio.run(dead.list_(read_config(config, overrides), batch, as_json))


def show(
    config: ConfigFile,
    task: Annotated[str, typer.Argument(help="A dead task's id.")],
    overrides: Overrides = None,
    batch: BatchOption = None,
) -> None:
    """Show a dead task, why it died, and the traceback."""
    import asyncio

    from rollstream.cli.handlers import dead

    asyncio.run(dead.show(read_config(config, overrides), task, batch))


def retry(
    config: ConfigFile,
    overrides: Overrides = None,
    task: Annotated[str | None, typer.Option(help="Only the task with this id.")] = None,
    batch: BatchOption = None,
) -> None:
    """Queue the dead tasks again. One that kept its samples is only scored again."""
    import asyncio

    from rollstream.cli.handlers import dead

    asyncio.run(dead.retry(read_config(config, overrides), task, batch))


def register(app: typer.Typer) -> None:
    dead = typer.Typer(help="See the tasks that were given up on, and retry them.", no_args_is_help=True)
    dead.command("list")(list_)
    dead.command()(show)
    dead.command()(retry)
    app.add_typer(dead, name="dead")
