"""The arguments and help of `rollstream export`, which `handlers/export.py` implements."""

from pathlib import Path
from typing import Annotated

import typer

from rollstream.cli.arguments import ConfigFile, Overrides, read_config


def export(
    config: ConfigFile,
    out: Annotated[Path, typer.Argument(help="A .parquet or .jsonl file.")],
    overrides: Overrides = None,
    chat: Annotated[bool, typer.Option("--chat", help="Write `messages` for fine-tuning, not tokens.")] = False,
    min_reward: Annotated[float | None, typer.Option(help="Only samples with at least this reward.")] = None,
    best: Annotated[int | None, typer.Option(min=1, metavar="K", help="Only the best K samples of a group.")] = None,
    unique: Annotated[bool, typer.Option("--unique", help="Drop samples that repeat an earlier one.")] = False,
    evals: Annotated[bool, typer.Option("--evals", help="Write the evals' samples, not the training data.")] = False,
    steps: Annotated[
        str | None, typer.Option("--steps", metavar="STEPS", help="Only these steps, such as 3, 3-7 or 3,5,9-.")
    ] = None,
    pairs: Annotated[
        bool, typer.Option("--pairs", help="Write `prompt`, `chosen` and `rejected` for DPO, not tokens.")
    ] = False,
    skip_damaged: Annotated[
        bool, typer.Option("--skip-damaged", help="Leave out the groups that cannot be read, and count them.")
    ] = False,
) -> None:
    """Write the delivered experiences to a file, one per row."""
    from rollstream.cli.handlers.export import main
    from rollstream.client.export.rows import Selection
    from rollstream.client.export.steps import StepRanges

    selection = Selection(
        chat, evals, min_reward, best, unique, None if steps is None else StepRanges.parse(steps), pairs
    )
    main(read_config(config, overrides), out, selection, skip_damaged)


def register(app: typer.Typer) -> None:
    app.command()(export)
