"""The arguments that most commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from rollstream.config import Config

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The run's YAML file.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings to override.")]
Host = Annotated[
    str | None,
    typer.Option(help="The address or interface at which other nodes reach this one, if not the usual one."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def read_config(path: Path, overrides: list[str] | None) -> "Config":
    """Load a config. The import is deferred so that `--help` does not load pydantic."""
    from rollstream.config import load_config

    return load_config(path, overrides or ())
