"""The arguments and help of `rollstream run` and `up`, which `handlers/run.py` implements."""

from pathlib import Path
from typing import Annotated

import typer

from rollstream.cli.arguments import ConfigFile, Host, Overrides, read_config
from rollstream.errors import InputError

Listen = Annotated[
    bool, typer.Option("--listen", help="Serve Redis and Ray to other hosts, with secrets kept in the run's folder.")
]


def run(config: ConfigFile, overrides: Overrides = None, listen: Listen = False, host: Host = None) -> None:
    """Run the whole stack on this machine until the tasks are done. Run it again to resume."""
    _start(config, overrides, listen, host, stay_up=False)


def up(config: ConfigFile, overrides: Overrides = None, listen: Listen = False, host: Host = None) -> None:
    """Run the whole stack on this machine, and stay up for producers and trainers."""
    _start(config, overrides, listen, host, stay_up=True)


def _start(config: Path, overrides: list[str] | None, listen: bool, host: str | None, *, stay_up: bool) -> None:
    from rollstream.cli.handlers.run import in_foreground
    from rollstream.stack.listening import own_address

    if host and not listen:
        raise InputError("--host goes with --listen")
    loaded, address = read_config(config, overrides), own_address(host) if listen else None
    raise typer.Exit(in_foreground(loaded, [str(config), *(overrides or ())], stay_up=stay_up, listen=address))


def register(app: typer.Typer) -> None:
    app.command()(run)
    app.command()(up)
