"""The pipeline service: a worker and an archiver."""

from rollstream.config import Config
from rollstream.pipeline.archiver import Archiver
from rollstream.pipeline.worker import Worker
from rollstream.store import Store
from rollstream.store.registry import this_process
from rollstream.tasking import race


async def run_pipeline(config: Config, store: Store) -> None:
    process = this_process("pipeline")
    await race(
        Worker(config, store, process.name).run(),
        Archiver(config, store).run(),
        store.registry.keep_beating(lambda: process),
    )
