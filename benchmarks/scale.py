"""The benchmark of the scheduler's CPU time for a task, with few runners and with many.

The scheduler has a thread to itself, whose CPU time is the measure. The runners, the engine, the pipeline and the
reader are real, and share the main thread. Ray's cost for a call is thus not counted.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.baselines import redis_server, scratch
from benchmarks.harness import REPEATS, Figures, small_tasks
from benchmarks.throughput import BATCH, consume, produce
from rollstream.client.run import AsyncRun
from rollstream.cluster.handles import Handle
from rollstream.cluster.ids import ActorId
from rollstream.cluster.local import LocalActor, LocalActors
from rollstream.config import Config, load_config
from rollstream.pipeline.service import run_pipeline
from rollstream.scheduler.service import Scheduler
from rollstream.stack.actors import build
from rollstream.store import Store
from rollstream.util.aio import cancel
from rollstream.util.bridge import BackgroundBridge, Bridge
from rollstream.util.tuning import tune_memory

FEW, MANY = 8, 256
_TASKS = BATCH
_IDLE_SECONDS = 4
"""The time for which an idle scheduler is measured, in which each runner sends one heartbeat."""


class _ActorOnLoop(Handle[Any]):
    """A handle, for another thread, of a local actor."""

    def __init__(self, actor: LocalActor, bridge: Bridge) -> None:
        super().__init__(actor.id)
        self._actor, self._bridge = actor, bridge

    def _send(self, method: str, /, *args: Any, **kwargs: Any) -> Awaitable[Any]:
        async def call() -> Any:
            return await getattr(self._actor.remote, method)(*args, **kwargs)

        return asyncio.ensure_future(self._bridge.call(call()))

    async def kill(self) -> None:
        await self._bridge.call(self._actor.kill())


class _ActorsOnLoop:
    """A `Factory`, for another thread, of the local actors on the running loop."""

    def __init__(self, actors: LocalActors) -> None:
        self._actors, self._bridge = actors, Bridge()

    async def spawn(self, actor_id: ActorId) -> _ActorOnLoop:
        return _ActorOnLoop(await self._bridge.call(self._actors.spawn(actor_id)), self._bridge)

    async def find(self, actor_id: ActorId) -> _ActorOnLoop | None:
        actor = await self._bridge.call(self._actors.find(actor_id))
        return actor and _ActorOnLoop(actor, self._bridge)

    async def ids(self) -> list[ActorId]:
        return list(await self._bridge.call(self._actors.ids()))


@asynccontextmanager
async def _open(config: Config) -> AsyncIterator[Store]:
    store = await Store(config.redis, config.name, retry_timeout=None).open(config)
    try:
        yield store
    finally:
        await store.close()


async def _schedule(config: Config, actors: _ActorsOnLoop) -> None:
    async with _open(config) as store:
        await Scheduler(config, store, actors).run()


async def _thread_time() -> float:
    return time.thread_time()


async def _measure(runners: int, in_flight: int) -> Figures:
    """Return the scheduler's percent of a core when idle, and its milliseconds for a task beyond that."""
    async with AsyncExitStack() as exits:
        folder = exits.enter_context(scratch())
        settings = {
            "dir": folder / "run",
            "redis": exits.enter_context(redis_server(folder, durable=False)),
            "workflow": f"{Path(__file__).with_name('workflows.py')}:no_op",
            "engine": {"kind": "sim"},
            "training": {"groups_per_step": 64},
            "runners": {"count": runners},
            "scheduler": {"max_in_flight": in_flight},
        }
        config = load_config(settings)
        store = await exits.enter_async_context(_open(config))
        run, actors = AsyncRun(store, config.dir, config), LocalActors(partial(build, config))
        exits.push_async_callback(actors.close)
        exits.push_async_callback(cancel, asyncio.create_task(run_pipeline(config, store)))
        thread = BackgroundBridge()
        exits.push_async_callback(asyncio.to_thread, thread.close)
        exits.push_async_callback(cancel, thread.call(_schedule(config, _ActorsOnLoop(actors))))

        async def cost(work: Awaitable[Any]) -> tuple[float, float]:
            used, began = await thread.call(_thread_time()), time.perf_counter()
            await work
            return await thread.call(_thread_time()) - used, time.perf_counter() - began

        async with asyncio.timeout(120):
            while sum(one.role == "runner" and one.state == "up" for one in await store.registry.processes()) < runners:
                await asyncio.sleep(0.2)
        steps = run.reader().steps(timeout=60)
        await asyncio.gather(produce(run, small_tasks, BATCH), consume(steps, BATCH))
        used, seconds = await cost(asyncio.sleep(_IDLE_SECONDS))
        idle, costs = used / seconds, []
        for _ in range(REPEATS):
            used, seconds = await cost(asyncio.gather(produce(run, small_tasks, _TASKS), consume(steps, _TASKS)))
            costs.append((used - idle * seconds) / _TASKS * 1000)
        return {f"ms_at_{runners}": costs, f"idle_percent_at_{runners}": [100 * idle]}


async def many_runners(in_flight: int = FEW) -> Figures:
    """Measure the scheduler's CPU time for a task with FEW and with MANY runners, in turn.

    With FEW tasks in flight, both sides have passes of the same size, and a call for each lease.
    """
    tune_memory()
    figures: Figures = {}
    for runners in (FEW, MANY, MANY, FEW):
        for name, values in (await _measure(runners, in_flight)).items():
            figures.setdefault(name, []).extend(values)
    return figures


async def busy_runners() -> Figures:
    """Measure the same with work for all of the MANY runners. Only the FEW then get several leases in a call."""
    return await many_runners(MANY)
