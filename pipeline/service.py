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

_FREEZE_GRACE = 10.0
"""Seconds beyond `pipeline.timeout` for which the event loop may be blocked before the process exits."""


async def run_pipeline(
    config: Config, store: Store, engines: Directory | None = None, *, owns_process: bool = False
) -> None:
    """Run a worker and an archiver until cancelled.

    `engines` is where to find the auxiliary models, if there are any. `owns_process` says that the pipeline has the
    process to itself, and so may exit if it freezes.
    """
    process = this_process("pipeline")
    async with auxiliary_models(config, store.registry, engines) if engines else nullcontext() as models:
        worker = Worker(config, store, process.name, models)
        await race(
            worker.run(),
            Archiver(config, store).run(),
            store.registry.send_heartbeats(lambda: msgspec.structs.replace(process, detail=worker.report())),
            *([_exit_if_frozen(config.pipeline.timeout + _FREEZE_GRACE)] if owns_process else []),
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
