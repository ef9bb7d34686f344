"""Implements `rollstream submit`: submits a task file to a run, and shows the progress."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rollstream.cli.display.notes import show_notes
from rollstream.config import Config, load_config
from rollstream.config.read import load_section
from rollstream.config.tasks import SourceConfig, held_out
from rollstream.errors import RollstreamError
from rollstream.producers.sources.reader import TaskReader
from rollstream.producers.submit import check_start, submit_file
from rollstream.stack.open_run import open_run
from rollstream.store.client import RedisClient
from rollstream.store.recovery.reading import stored_reading
from rollstream.util.formatting import counted
from rollstream.wire import Kind


def submit(config_file: Path, file: str, overrides: Sequence[str], kind: Kind) -> None:
    show_notes()
    config = load_config(config_file, [override for override in overrides if not override.startswith("tasks.")])
    options = [override.removeprefix("tasks.") for override in overrides if override.startswith("tasks.")]
    source = load_section(SourceConfig, {"path": file}, options, "tasks", Path.cwd())
    source = held_out(source) if kind == "eval" else source
    # An embedded server's run is all in its folder, where the reader looks by itself.
    reader = TaskReader(source, config, reading=None if config.redis == "embedded" else asyncio.run(_reading(config)))
    counts: Counter[bool] = Counter()
    try:
        asyncio.run(_enqueue(config, reader, check_start(reader), kind, counts))
    except RollstreamError:
        if counts:
            print(
                f"The first {counts.total():,} tasks are in the run; the same command adds the rest.", file=sys.stderr
            )
        raise
    skipped = f" Skipped {counted(reader.skipped, 'bad row')}." if reader.skipped else ""
    print(f"Submitted {counted(counts[True], 'task')}; {counts[False]:,} already there.{skipped}")


async def _reading(config: Config) -> int:
    client = RedisClient(config.redis, config.name, retry_timeout=5)
    try:
        return await stored_reading(config, client)
    finally:
        await client.close()


async def _enqueue(
    config: Config, reader: TaskReader, payloads: Iterator[bytes], kind: Kind, counts: Counter[bool]
) -> None:
    """Submit the file's batches. `counts` tallies new tasks under True, and those already there under False."""
    live, shown = sys.stderr.isatty(), time.monotonic()
    async with open_run(config, write=True) as run:
        ended = (await run.store.ledger()).ended
        try:
            async for size, new in submit_file(run.store, reader, payloads, kind, wait=not run.stopped):
                counts[new] += size
                if time.monotonic() - shown >= (0.2 if live else 5):
                    shown = time.monotonic()
                    print(f"{counts.total():,} tasks so far", end="\r" if live else "\n", file=sys.stderr)
        finally:
            # Submitting cleared the end-of-data mark, without which a `run` that is under way would never end.
            if ended:
                await run.store.batches.end_of_data()
