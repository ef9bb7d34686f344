"""`rollstream ui`: serves a run's dashboard until interrupted."""

from typing import Annotated

import typer

from rollstream.cli.arguments import ConfigFile, Overrides, read_config


def ui(
    config: ConfigFile,
    overrides: Overrides = None,
    host: Annotated[str, typer.Option(help="The address to listen on. The page has no login.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on; 0 picks a free one.")] = 8750,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Also answer under this host name. May be repeated.")
    ] = None,
) -> None:
    """Serve a read-only dashboard, and Prometheus metrics at /metrics. Works on a stopped run too."""
    from rollstream.cli.interrupt import until_interrupted
    from rollstream.stack import health
    from rollstream.stack.follow import follow
    from rollstream.ui.server import serving
    from rollstream.ui.view import View
    from rollstream.util.aio import race

    settings = read_config(config, overrides)

    async def serve() -> None:
        view = View(settings)
        async with serving(view, host, port, allow_host or ()) as url:
            print(f"The dashboard of {settings.name} is at {url}", flush=True)
            await race(follow(settings, view.watch, view.set_unavailable), health.keep_touching())

    until_interrupted(serve())


def register(app: typer.Typer) -> None:
    app.command()(ui)
