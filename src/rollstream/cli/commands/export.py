"""`rollstream export`: writes a run's experiences to a Parquet or JSONL file."""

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
) -> None:
    """Write the delivered experiences to a file, one per row."""
    import asyncio

    from rollstream.client.export.rows import Selection
    from rollstream.client.export.rows import export as write
    from rollstream.errors import InputError
    from rollstream.stack.open_run import open_run

    loaded = read_config(config, overrides)
    if any(out.resolve() == Path(source.path).resolve() for source in loaded.sources):
        raise InputError(f"{out} is one of the run's task files: export to another name")

    async def read() -> int:
        async with open_run(loaded) as run:
            end = (await run.store.log.head()).position
            return await write(run.history, end, out, Selection(chat, evals, min_reward, best, unique))

    print(f"Wrote {asyncio.run(read()):,} {'chats' if chat else 'experiences'} to {out}")


def register(app: typer.Typer) -> None:
    app.command()(export)
