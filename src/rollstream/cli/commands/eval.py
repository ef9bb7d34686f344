"""The arguments and help of `rollstream eval`, which `handlers/eval.py` implements."""

from typing import Annotated

import typer

from rollstream.cli.arguments import ConfigFile, Json


def evaluate(
    config: ConfigFile,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL] [KEY=VALUE]...",
            help="A model, a LoRA adapter or a folder of checkpoints, by default the config's; settings to override.",
        ),
    ] = None,
    past: Annotated[bool, typer.Option("--past", help="Run nothing: show the evals that the run has made.")] = False,
    as_json: Json = False,
) -> None:
    """Score a model, or each checkpoint in a folder, on the config's eval sets (or else on its tasks)."""
    from rollstream.cli.handlers.eval import main

    raise typer.Exit(main(config, words or [], past=past, as_json=as_json))


def register(app: typer.Typer) -> None:
    app.command("eval")(evaluate)
