"""The commands that each run one service: `rollstream scheduler`, `feeder`, `pipeline`, `scorer` and `gateway`."""

from collections.abc import Callable
from typing import Annotated

import typer

from rollstream.cli.arguments import ConfigFile, Overrides, read_config

_ROLES = {
    "scheduler": "Run one scheduler. A second stands by. SIGTERM hands over; Ctrl-C also ends the runners and engines.",
    "feeder": "Submit the config's `tasks` as fast as the run takes them, and exit once they are done.",
    "pipeline": "Run one pipeline worker, with the archiver.",
    "scorer": "Run one scorer: an RQ worker for the rewards that have `where: scorer`.",
    "gateway": "Run the OpenAI endpoint for outside agents.",
}


Stay = Annotated[
    bool, typer.Option("--stay", help="Do not exit, so that a trainer can still go back with `replay=False`.")
]


def _serve(role: str, config: ConfigFile, overrides: Overrides, *, stay: bool = False) -> None:
    import asyncio

    from rollstream.stack.services import serve

    asyncio.run(serve(role, read_config(config, overrides), stay=stay))


def _command(role: str) -> Callable[..., None]:
    def command(config: ConfigFile, overrides: Overrides = None) -> None:
        _serve(role, config, overrides)

    def feeder(config: ConfigFile, overrides: Overrides = None, stay: Stay = False) -> None:
        _serve(role, config, overrides, stay=stay)

    return feeder if role == "feeder" else command


def register(app: typer.Typer) -> None:
    for role, text in _ROLES.items():
        app.command(role, help=text)(_command(role))
