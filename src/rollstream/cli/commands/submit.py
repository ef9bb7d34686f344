from pathlib import Path
from typing import Annotated

import typer

from rollstream.cli.arguments import ConfigFile, Overrides, read_config


def submit(
    config: ConfigFile,
    file: Annotated[Path, typer.Argument(help="A task file.")],
    overrides: Overrides = None,
    n: Annotated[int, typer.Option("--n", min=1, help="Samples of each task.")] = 1,
) -> None:
    """Enqueue a file. Submitting the same file again adds nothing."""
    import asyncio
    import hashlib

    from rollstream.config.tasks import TaskSetConfig
    from rollstream.producers.feeder import batches
    from rollstream.stack.visit import visit

    loaded, taskset = read_config(config, overrides), TaskSetConfig(path=file, n=n)
    total = sum(map(len, batches(taskset)))
    with file.open("rb") as content:
        name = f"{file.name}-{hashlib.file_digest(content, 'sha256').hexdigest()[:8]}-n{n}"

    async def enqueue() -> int:
        new = 0
        async with visit(loaded, write=True) as run:
            for number, batch in enumerate(batches(taskset), 1):
                new += len(batch) * await run.store.batches.submit(f"{name}-{number}", batch)
        return new

    new = asyncio.run(enqueue())
    print(f"Submitted {new} tasks; {total - new} were there already.")


def register(app: typer.Typer) -> None:
    app.command()(submit)
