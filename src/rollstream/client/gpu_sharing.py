"""The trainer's side of sharing GPUs: it takes turns with colocated engines, and is warned of any other on its card."""

import asyncio
import logging
import os
import sys
import time
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress

from rollstream.cluster.ids import ReplicaId
from rollstream.config.root import POLICY
from rollstream.errors import RollstreamError
from rollstream.monitoring.waiting import Wait
from rollstream.store import Store
from rollstream.store.registry import Process
from rollstream.util.aio import cancel
from rollstream.util.gpus import free_gpu_cache, gpus_in_use, visible_gpus

log = logging.getLogger(__name__)

_POLL_INTERVAL = 0.1


def is_starting(process: Process) -> bool:
    """Return whether an actor is starting now. An engine that waits for the trainer's next publication is not."""
    return process.state == "starting" and process.detail.get("waits_for") != "trainer"


async def await_colocated_engines(store: Store, timeout: float) -> None:
    """Wait until a colocated run's engines have started, so that the caller's model does not load beside theirs.

    The wait ends early if the run has had no scheduler for `timeout` seconds, since then no engine is about to start.
    """
    if not (count := (await store.weights.pacing()).colocated_engines):
        return
    free_gpu_cache()
    wait = Wait(store, "the colocated engines to start, before the trainer takes any of their GPUs' memory", None)
    wanted, last_alive = {str(ReplicaId.engine(POLICY, index)) for index in range(count)}, time.monotonic()
    while True:
        processes = await store.registry.processes()
        engines = [process for process in processes if process.role == "engine"]
        if wanted <= {engine.name for engine in engines} and not any(map(is_starting, engines)):
            return
        if any(process.role in ("supervisor", "scheduler") for process in processes):
            last_alive = time.monotonic()
            await wait.check()
        elif time.monotonic() - last_alive >= timeout:
            log.warning("run %r has no scheduler: load no model on its GPUs until its engines are up", store.name)
            return
        await asyncio.sleep(_POLL_INTERVAL)


@asynccontextmanager
async def freeing_cache_for_engines(store: Store) -> AsyncIterator[None]:
    """Free this rank's GPU cache as soon as any rank begins to publish during the block.

    A rank that does not publish may wait in a barrier while the engines wake, and so never call us in time.
    """

    async def free_at_publication() -> None:
        # The last publication may still be marked as on its way, so the first sign of one is not always the last.
        seen: set[object] = set()
        with suppress(RollstreamError):
            while True:
                view = await store.weights.view()
                if (signs := {*(each.name for each in view.loading), *(["writing"] if view.writing else [])}) - seen:
                    free_gpu_cache()
                seen = set(signs)
                await asyncio.sleep(_POLL_INTERVAL)

    watching = asyncio.create_task(free_at_publication())
    try:
        yield
    finally:
        await cancel(watching)


class SharedGpuWarning:
    """Warns, once for each card, that a trainer's process has a GPU in common with an engine that never sleeps.

    It is no error, since a small model may well fit beside an engine.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._warned: set[str] = set()

    async def check_in_use(self) -> None:
        """Check the GPUs on which this process holds memory."""
        await self._check(gpus_in_use(), "the trainer uses")

    async def check_default(self, *, is_trainer: bool = False) -> None:
        """Check the GPUs in use or, before there are any, the one that this process would get by default.

        Unless it `is_trainer`, a process that has not imported torch is taken for a producer.
        """
        if not (is_trainer or "torch" in sys.modules) or not (await self._store.weights.pacing()).trainer:
            return
        if gpus_in_use():
            return await self.check_in_use()
        rank, visible = os.environ.get("LOCAL_RANK", ""), await asyncio.to_thread(visible_gpus) or []
        device = int(rank) if rank.isdecimal() and len(visible) > 1 else 0
        default = [gpu.uuid for gpu in visible[device : device + 1]]
        await self._check(default, f"a trainer in this process would by default use cuda:{device},")

    async def _check(self, gpus: Collection[str], subject: str) -> None:
        if not (unchecked := set(gpus) - self._warned):
            return
        sleeps = bool((await self._store.weights.pacing()).colocated_engines)
        engines = [process for process in await self._store.registry.processes() if process.role == "engine"]
        awake = [engine for engine in engines if not (sleeps and ReplicaId.parse(engine.name).model == POLICY)]
        for gpu in sorted(unchecked):
            shares = {engine.name: share for engine in awake if (share := engine.detail.get("gpus", {}).get(gpu))}
            # Fractions that leave a part of the card are the user's way to share it on purpose.
            if sum(shares.values()) > 0.99:
                self._warned.add(gpu)
                log.warning(
                    "%s %s, which %s also uses and never frees, so one of them may run out of memory. Keep them "
                    "apart with engine.devices and CUDA_VISIBLE_DEVICES, %sor leave the trainer room with a fractional "
                    "`gpus`: see docs/gpus.md",
                    *(subject, gpu, " and ".join(shares), "" if sleeps else "take turns with engine.colocate, "),
                )
