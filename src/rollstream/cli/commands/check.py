"""The arguments and help of `rollstream check`, which `handlers/check.py` implements."""

import typer

from rollstream.cli.arguments import ConfigFile, Json, Overrides


def check(config: ConfigFile, overrides: Overrides = None, as_json: Json = False) -> None:
    """Test the tasks, template and rewards, with no services or model weights. Exits with 1 if it finds an error."""
    from rollstream.cli.handlers.check import main

    raise typer.Exit(main(config, overrides or [], as_json=as_json))


def register(app: typer.Typer) -> None:
    app.command()(check)
