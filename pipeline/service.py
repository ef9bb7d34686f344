"""The pipeline service: a worker and an archiver."""

import asyncio
import faulthandler
from contextlib import nullcontext

import msgspec

from rollstream.cluster.handles import Directory
from rollstream.config import Config
from rollstream.engines.models import auxiliary_models
from rollstream.pipeline.archiver import Archiver
from rollstream.pipeline.worker import Worker
from rollstream.store import Store
from rollstream.store.registry import this_process
from rollstream.util.aio import race


async def run_pipeline(
    config: Config, store: Store, engines: Directory | None = None, *, exit_if_blocked: float | None = None
) -> None:
    """Run a worker and an archiver until cancelled.

    `engines` is where to find the auxiliary models, if there are any. `exit_if_blocked` is for a process that no
    watchdog would replace: it exits once its event loop has been blocked for that many seconds.
    """
    process = this_process("pipeline")
    async with auxiliary_models(config, store.registry, engines) if engines else nullcontext() as models:
        worker = Worker(config, store, process.name, models)
        await race(
            worker.run(),
            Archiver(config, store).run(),
            store.registry.send_heartbeats(lambda: msgspec.structs.replace(process, detail=worker.report())),
            *([_exit_if_frozen(exit_if_blocked)] if exit_if_blocked else []),
        )


async def _exit_if_frozen(seconds: float) -> None:
    """Log every thread's stack and exit, if the event loop does not run for `seconds`.

    User code that blocks the loop or keeps the GIL stops every timer but faulthandler's, which needs neither. The group
    that was being processed is then a suspect, like any that crashed a worker.
    """
    try:
        while True:
            faulthandler.dump_traceback_later(seconds, exit=True)
            await asyncio.sleep(1)
    finally:
        faulthandler.cancel_dump_traceback_later()
