"""The arguments and help of `rollstream check`, which `handlers/check.py` implements."""

from typing import Annotated

import typer

from rollstream.cli.arguments import ConfigFile, Json, Overrides


def check(
    config: ConfigFile,
    overrides: Overrides = None,
    as_json: Json = False,
    engine: Annotated[
        bool,
        typer.Option(
            "--engine",
            help="Also start the real engine, and compare it with a forward pass before and after weight updates.",
        ),
    ] = False,
) -> None:
    """Test the tasks, template and rewards, with no services or model weights. Exits with 1 if it finds an error."""
    from rollstream.cli.handlers.check import main

    raise typer.Exit(main(config, overrides or [], as_json=as_json, engine=engine))


def register(app: typer.Typer) -> None:
    app.command()(check)
