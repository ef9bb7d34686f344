"""`rollstream join`: runs this machine as a node of a run's Ray cluster."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rollstream.cli.arguments import Host, Overrides, read_config
from rollstream.errors import InputError

if TYPE_CHECKING:
    from rollstream.config.logs import LogsConfig


def join(
    target: Annotated[str, typer.Argument(metavar="CONFIG", help="The run's YAML file, or a Ray head's HOST:PORT.")],
    overrides: Overrides = None,
    resource: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=AMOUNT", help="A resource to offer. CPU and GPU are detected unless given."),
    ] = None,
    host: Host = None,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for the run to start or come back.")] = 600,
) -> None:
    """Add this machine to a run's cluster, for engines and runners, until interrupted.

    With HOST:PORT, the only settings are those under `logs`.
    """
    from functools import partial

    from rollstream.cli.interrupt import until_interrupted
    from rollstream.stack.listening import own_address
    from rollstream.stack.liveness.limits import DEFAULT_HEARTBEAT
    from rollstream.stack.ray.join import Cluster, confine_node, locate, serve_as_node
    from rollstream.util import logs

    def given() -> Cluster:
        return target, {}

    is_address = target.rpartition(":")[2].isdecimal() and not Path(target).exists()
    config = None if is_address else read_config(Path(target), overrides)
    resources, own = dict(map(_resource, resource or ())), host and own_address(host)
    settings = config.logs if config else _log_settings(target, overrides or [])
    logs.configure("node", config.name if config else target, settings.format, settings.level)

    resources = confine_node(config, resources) if config else resources
    find = partial(locate, config) if config else given
    place = config.dir if config else target
    heartbeat = config.scheduler.heartbeat if config else DEFAULT_HEARTBEAT
    until_interrupted(serve_as_node(find, resources, own, timeout, target=place, logs=settings, heartbeat=heartbeat))


def _log_settings(address: str, overrides: list[str]) -> "LogsConfig":
    """Return the `logs` settings from the overrides alone, for a node that is given an address and no config."""
    from rollstream.config.logs import LogsConfig
    from rollstream.config.read import load_section
    from rollstream.config.section import Section

    class OnlyLogs(Section):
        logs: LogsConfig = LogsConfig()

    def about_logs(override: str) -> bool:
        return override.startswith(("logs.", "logs="))

    if not all(map(about_logs, overrides)):
        raise InputError(f"{address} is an address, not a config, so only the settings under `logs` can be given")
    # All of a deployment's containers get the same variable, so it also has settings that a node has no use for.
    shared = filter(about_logs, os.environ.get("ROLLSTREAM_OVERRIDES", "").split())
    return load_section(OnlyLogs, {}, [*shared, *overrides], address, Path.cwd()).logs


def _resource(text: str) -> tuple[str, float]:
    name, _, amount = text.partition("=")
    if not name or not amount.isdecimal():
        raise InputError(f"--resource {text}: write a name and a whole number, such as sandbox=8")
    return name, float(amount)


def register(app: typer.Typer) -> None:
    app.command()(join)
