from pathlib import Path
from typing import Annotated

import typer

from rollstream.cli.arguments import ConfigFile, Overrides, read_config


def export(
    config: ConfigFile,
    out: Annotated[Path, typer.Argument(help="A .parquet or .jsonl file.")],
    overrides: Overrides = None,
) -> None:
    """Write the delivered experiences to a file, one a row."""
    import asyncio

    from rollstream.client.export import export as write
    from rollstream.stack.visit import visit

    async def read() -> int:
        async with visit(read_config(config, overrides)) as run:
            return await write(run.history, (await run.store.log.head()).offset, out)

    print(f"Wrote {asyncio.run(read()):,} experiences to {out}")


def register(app: typer.Typer) -> None:
    app.command()(export)
