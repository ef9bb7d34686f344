"""The arguments and help of `rollstream submit`, which `handlers/submit.py` implements."""

from typing import Annotated

import typer

from rollstream.cli.arguments import ConfigFile


def submit(
    config: ConfigFile,
    file: Annotated[str, typer.Argument(help="A task file, folder or glob, hf:NAME, or - for standard input.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Settings to override. Those under `tasks.` apply to FILE."),
    ] = None,
    n: Annotated[int, typer.Option("--n", min=1, help="Samples of each task.")] = 1,
    as_eval: Annotated[bool, typer.Option("--eval", help="Score the tasks, and keep them out of training.")] = False,
) -> None:
    """Submit a file of tasks to a run. Submitting the same file again adds nothing."""
    from rollstream.cli.handlers.submit import submit as enqueue

    enqueue(config, file, [f"tasks.n={n}", *(overrides or ())], "eval" if as_eval else "train")


def register(app: typer.Typer) -> None:
    app.command()(submit)
