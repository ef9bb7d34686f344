"""The pipeline service: a worker and an archiver."""

from contextlib import nullcontext

import msgspec

from rollstream.cluster.actors import Directory
from rollstream.config import Config
from rollstream.engines.models import auxiliary_models
from rollstream.pipeline.archiver import Archiver
from rollstream.pipeline.worker import Worker
from rollstream.store import Store
from rollstream.store.registry import this_process
from rollstream.tasking import race


async def run_pipeline(config: Config, store: Store, engines: Directory | None = None) -> None:
    """`engines` is where rewards and operators find the auxiliary models, if there are any."""
    process = this_process("pipeline")
    async with auxiliary_models(config, store.registry, engines) if engines else nullcontext() as models:
        worker = Worker(config, store, process.name, models)
        await race(
            worker.run(),
            Archiver(config, store).run(),
            store.registry.keep_beating(lambda: msgspec.structs.replace(process, detail=worker.report())),
        )
