"""`rollstream scale`: changes the number of runners of a run that is up."""

from typing import Annotated

import typer

from rollstream.cli.arguments import ConfigFile, Overrides, read_config


def scale(
    config: ConfigFile,
    runners: Annotated[int, typer.Argument(min=0, help="How many runners there should be.")],
    overrides: Overrides = None,
) -> None:
    """Add runners to a run that is up, or drain some. The new count lasts until the run is started again."""
    from rollstream.client.connect import connect

    with connect(read_config(config, overrides), timeout=3) as run:
        run.scale(runners)
    print(f"Scaling to {runners} runners. Any extra runners finish their running samples first.")


def register(app: typer.Typer) -> None:
    app.command()(scale)
