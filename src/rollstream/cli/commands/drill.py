"""`rollstream drill`: runs a fault drill in a new folder, and prints its report."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rollstream.cli import exits
from rollstream.cli.arguments import Json
from rollstream.drill.faults import EPISODE_HEARTBEAT, EPISODE_SECONDS, HEARTBEAT, KINDS, Fault
from rollstream.errors import InputError

_FAULTS_HELP = f"How many faults. They come in rounds of all {len(KINDS)} kinds."
_EPISODE_FAULTS, _EPISODE_TASKS_PER_FAULT = 6, 20
_EPISODES_HELP = (
    "Kill a runner, an engine or the whole stack under 30-turn episodes and long replies, and count what is redone. "
    f"The defaults are then {_EPISODE_FAULTS} faults, {_EPISODE_TASKS_PER_FAULT} tasks for each, "
    f"and a heartbeat of {EPISODE_HEARTBEAT:g} s."
)
_SECONDS_HELP = "With --episodes, the length of an episode and the time between faults."


def drill(
    context: typer.Context,
    faults: Annotated[int, typer.Option(min=1, help=_FAULTS_HELP)] = 17,
    tasks: Annotated[int, typer.Option(min=1, help="How many tasks, of four samples each.")] = 3400,
    seed: Annotated[int, typer.Option(help="Sets the order of the faults, and which processes they hit.")] = 0,
    overlap: Annotated[int, typer.Option(min=1, help="How many faults may be under way at once.")] = 1,
    heartbeat: Annotated[float, typer.Option(min=1, help="Seconds of silence that count as a freeze.")] = HEARTBEAT,
    only: Annotated[list[str] | None, typer.Option(help="Only this kind, such as kill-redis. May be repeated.")] = None,
    episodes: Annotated[bool, typer.Option("--episodes", help=_EPISODES_HELP)] = False,
    episode_seconds: Annotated[float, typer.Option(min=3, max=3600, help=_SECONDS_HELP)] = EPISODE_SECONDS,
    keep: Annotated[Path | None, typer.Option(help="A new folder to keep the run and its logs in.")] = None,
    as_json: Json = False,
) -> None:
    """Kill and freeze every part of a private stack under load, and check that nothing is lost. A few minutes."""
    import asyncio
    import shutil
    import tempfile
    from functools import partial

    import msgspec

    from rollstream.drill.drill import run_drill
    from rollstream.drill.episodes.drill import run_episode_drill
    from rollstream.drill.report import table

    if episodes:
        if overlap > 1:
            raise InputError("--overlap does not go with --episodes, whose faults are an episode's length apart")
        faults = faults if _is_given(context, "faults") else _EPISODE_FAULTS
        tasks = tasks if _is_given(context, "tasks") else _EPISODE_TASKS_PER_FAULT * faults
        heartbeat = heartbeat if _is_given(context, "heartbeat") else EPISODE_HEARTBEAT
    elif _is_given(context, "episode_seconds"):
        raise InputError("--episode-seconds needs --episodes")

    folder = _new_folder(keep) if keep else Path(tempfile.mkdtemp(prefix="rollstream-drill-"))
    done: list[Fault] = []

    def on_recovery(fault: Fault) -> None:
        done.append(fault)
        took = (fault.recovered_at or 0) - (fault.injected_at or 0)
        print(f"{len(done)}/{faults} {fault.kind.name}: recovered in {took:.1f} s", file=sys.stderr)

    run = partial(run_episode_drill, seconds=episode_seconds) if episodes else partial(run_drill, overlap=overlap)
    drilling = run(
        folder,
        faults=faults,
        tasks=tasks,
        seed=seed,
        heartbeat=heartbeat,
        only=only or (),
        on_recovery=on_recovery,
    )
    failed = False
    try:
        report = asyncio.run(drilling)
        failed = not report.passed
    finally:
        if not (keep or failed):
            shutil.rmtree(folder, ignore_errors=True)
    print(msgspec.json.encode(report).decode() if as_json else table(report))
    if failed:
        print(f"The run and its logs are in {folder}", file=sys.stderr)
        raise typer.Exit(exits.FAILED)


def _is_given(context: typer.Context, option: str) -> bool:
    source = context.get_parameter_source(option)
    return source is not None and source.name != "DEFAULT"


def _new_folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot make the new folder {path}: {error.strerror}") from None
    return path.resolve()


def register(app: typer.Typer) -> None:
    app.command()(drill)
