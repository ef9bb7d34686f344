from pathlib import Path
from typing import Annotated

import typer

from rollstream.cli.arguments import Host, Overrides, read_config
from rollstream.errors import InputError


def join(
    target: Annotated[str, typer.Argument(metavar="CONFIG", help="The run's YAML file, or a Ray head's HOST:PORT.")],
    overrides: Overrides = None,
    resource: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=AMOUNT", help="A resource to offer. CPU and GPU are counted unless given."),
    ] = None,
    host: Host = None,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for the run, at first or once lost.")] = 600,
) -> None:
    """Add this machine to a run's cluster, for engines and runners, until interrupted."""
    from functools import partial

    from rollstream import logs
    from rollstream.cli.interrupt import until_interrupted
    from rollstream.stack.join import Cluster, locate, serve_as_node
    from rollstream.stack.listening import own_address

    def given() -> Cluster:
        return target, {}

    is_address = target.rpartition(":")[2].isdecimal() and not Path(target).exists()
    config = None if is_address else read_config(Path(target), overrides)
    resources, own = dict(map(_resource, resource or ())), host and own_address(host)
    if config:
        logs.configure("node", config.name, config.logs.format, config.logs.level)
    elif overrides:
        raise InputError(f"{target} is an address, so there is no config for key=value settings to change")
    else:
        logs.configure("node", target)

    until_interrupted(serve_as_node(partial(locate, config) if config else given, resources, own, timeout))


def _resource(text: str) -> tuple[str, float]:
    name, _, amount = text.partition("=")
    if not name or not amount.isdecimal():
        raise InputError(f"--resource {text}: write a name and a whole number, such as sandbox=8")
    return name, float(amount)


def register(app: typer.Typer) -> None:
    app.command()(join)
