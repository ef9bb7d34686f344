"""The arguments and help of `rollstream tasks`, which `handlers/tasks.py` implements."""

from typing import Annotated

import typer

from rollstream.cli.arguments import Json


def tasks(
    file: Annotated[
        str, typer.Argument(help="A task file, folder or glob, hf:NAME, - for standard input, or a config.")
    ],
    options: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="A task set's settings, such as columns.prompt=text."),
    ] = None,
    as_json: Json = False,
    full: Annotated[bool, typer.Option("--full", help="Print JSON with every field of each task.")] = False,
) -> None:
    """Show how a file is read, and check all of it. Starts no service."""
    from rollstream.cli.handlers.tasks import preview

    preview(file, options or [], as_json=as_json or full, full=full)


def register(app: typer.Typer) -> None:
    app.command()(tasks)
