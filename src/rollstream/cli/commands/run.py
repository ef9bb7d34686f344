"""The arguments and help of `rollstream run` and `up`, which `handlers/run.py` implements."""

from pathlib import Path
from typing import Annotated

import typer

from rollstream.cli.arguments import ConfigFile, Host, Overrides, read_config
from rollstream.errors import InputError

Listen = Annotated[
    bool, typer.Option("--listen", help="Serve Redis and Ray to other hosts, with secrets kept in the run's folder.")
]
Fresh = Annotated[bool, typer.Option("--fresh", help="Set any old run aside, whole, and start over.")]


def run(
    config: ConfigFile, overrides: Overrides = None, listen: Listen = False, host: Host = None, fresh: Fresh = False
) -> None:
    """Run the whole stack on this machine until the tasks are done. Run it again to resume."""
    _start(config, overrides, listen, host, stay_up=False, fresh=fresh)


def up(
    config: ConfigFile, overrides: Overrides = None, listen: Listen = False, host: Host = None, fresh: Fresh = False
) -> None:
    """Run the whole stack on this machine, and stay up for producers and trainers."""
    _start(config, overrides, listen, host, stay_up=True, fresh=fresh)


def _start(
    config: Path, overrides: list[str] | None, listen: bool, host: str | None, *, stay_up: bool, fresh: bool
) -> None:
    from rollstream.cli.handlers.run import in_foreground
    from rollstream.stack.listening import own_address

    if host and not listen:
        raise InputError("--host goes with --listen")
    loaded, address = read_config(config, overrides), own_address(host) if listen else None
    loaded._invocation.command = [
        "up" if stay_up else "run",
        *["--listen"] * listen,
        *(["--host", host] if host else []),
    ]
    arguments = [str(config), *(overrides or ())]
    raise typer.Exit(in_foreground(loaded, arguments, stay_up=stay_up, listen=address, fresh=fresh))


def register(app: typer.Typer) -> None:
    app.command()(run)
    app.command()(up)
