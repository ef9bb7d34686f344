"""`rollstream init`: copies the starter config and tasks into a folder."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from rollstream.errors import InputError

_FILES = ("run.yaml", "tasks.jsonl")


def init(folder: Annotated[Path, typer.Argument(help="The folder to write them in.")] = Path(".")) -> None:
    """Write a starter config and tasks."""
    import shlex

    if existing := [str(folder / name) for name in _FILES if (folder / name).exists()]:
        raise InputError(f"{' and '.join(existing)} would be overwritten; name another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            (folder / name).write_bytes(files("rollstream.cli.starter").joinpath(name).read_bytes())
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    print(f"Wrote run.yaml and tasks.jsonl. Next: rollstream run {shlex.quote(str(folder / 'run.yaml'))}")


def register(app: typer.Typer) -> None:
    app.command()(init)
