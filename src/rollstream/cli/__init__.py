"""The `rollstream` command. Each command is a module that imports its heavy parts only when it runs."""

import sys
from importlib import import_module

import typer

from rollstream.errors import RollstreamError
from rollstream.util.logs import printable, redact
from rollstream.util.tuning import tune_memory

# The commands are listed in the order that --help shows them. Each module has a `register(app)`.
_MODULES = (
    "init",
    "check",
    "run",
    "fork",
    "services",
    "join",
    "tasks",
    "submit",
    "status",
    "ui",
    "export",
    "verify",
    "eval",
    "debug",
    "dead",
    "scale",
    "drill",
)


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="A durable rollout service for LLM reinforcement learning.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name in _MODULES:
        import_module(f"rollstream.cli.commands.{name}").register(app)
    return app


def main() -> None:
    tune_memory()
    try:
        build_app()(prog_name="rollstream")
    except RollstreamError as error:
        print(f"error: {printable(redact(str(error)))}", file=sys.stderr)
        sys.exit(error.exit_status)
