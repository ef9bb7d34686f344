"""The arguments and help of `rollstream fork`, which `handlers/fork.py` implements."""

from pathlib import Path
from typing import Annotated

import typer

from rollstream.cli.arguments import ConfigFile

NewFile = Annotated[Path, typer.Argument(metavar="NEW.yaml", help="The config to write. Its name is the new run's.")]
Changes = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to change in the fork.")]
StepNumber = Annotated[int, typer.Option("--step", min=0, help="The last of the parent's steps that the fork keeps.")]
Source = Annotated[
    Path | None, typer.Option("--from", metavar="DIR", help="The parent's folder, if it is not the one of CONFIG.")
]


def fork(config: ConfigFile, new: NewFile, step: StepNumber, changes: Changes = None, source: Source = None) -> None:
    """Make a new run that goes on after a step of this one, with any settings changed. The parent may be up."""
    from rollstream.cli.handlers.fork import main

    main(config, new, step, changes or [], source)


def register(app: typer.Typer) -> None:
    app.command()(fork)
