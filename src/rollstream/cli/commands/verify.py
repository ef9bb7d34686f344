"""The arguments and help of `rollstream verify`, which `handlers/verify.py` implements."""

from typing import Annotated

import typer

from rollstream.cli.arguments import ConfigFile, Json, Overrides, read_config

Repair = Annotated[
    bool, typer.Option("--repair", help="Set the damage aside, and queue or name the lost tasks. Stop the run first.")
]


def verify(config: ConfigFile, overrides: Overrides = None, repair: Repair = False, as_json: Json = False) -> None:
    """Check the archive, the checkpoints and the embedded Redis's files. Exits with 1 for damage or missing tasks."""
    from rollstream.cli.handlers.verify import main

    arguments = [str(config), *(overrides or ())]
    raise typer.Exit(main(read_config(config, overrides), arguments, repairing=repair, as_json=as_json))


def register(app: typer.Typer) -> None:
    app.command()(verify)
