"""Benchmarks of throughput, latency and CPU cost, from the producer to the reader and the archive."""

import asyncio
import statistics
import time
from collections.abc import AsyncIterator, Callable

import rollstream as rs
from benchmarks.baselines import cpu_seconds
from benchmarks.harness import REPEATS, Figures, reference_tasks, small_tasks, stack
from rollstream.client.run import AsyncRun

BATCH = 512


async def produce(run: AsyncRun, make: Callable[[int], list[rs.Task]], count: int) -> None:
    for _ in range(count // BATCH):
        await run.submit(make(BATCH))


async def consume(steps: AsyncIterator[rs.Step], count: int) -> None:
    while count > 0:
        step = await anext(steps)
        count -= len(step.groups)
        await step.ack()


async def _rate(workflow: str, durable: bool, count: int) -> Figures:
    figures: Figures = {"tasks_per_s": [], "cpu_s_per_1000": []}
    async with stack(workflow, durable=durable) as run:
        reader = run.reader()
        steps = reader.steps()
        for size in [BATCH, *[count] * REPEATS]:
            cpu, began = cpu_seconds(), time.perf_counter()
            await asyncio.gather(produce(run, reference_tasks, size), consume(steps, size))
            await reader.state_dict()  # This returns once everything is archived.
            figures["tasks_per_s"].append(size / (time.perf_counter() - began))
            figures["cpu_s_per_1000"].append((cpu_seconds() - cpu) / size * 1000)
    return {name: values[1:] for name, values in figures.items()}  # The first is the warm-up.


async def memory() -> Figures:
    """Measure the rate of no-op tasks on a Redis that writes nothing to disk."""
    return await _rate("no_op", False, 8 * BATCH)


async def durable() -> Figures:
    """Measure the rate of no-op tasks on a Redis that syncs every write."""
    return await _rate("no_op", True, 8 * BATCH)


async def through_engine() -> Figures:
    """Measure the rate of tasks that call the `sim` engine, on a Redis that syncs every write."""
    return await _rate("timed", True, 4 * BATCH)


async def latency() -> Figures:
    """Measure the latency of a no-op task, which is what the peer's latency is measured on."""
    return await _latency("no_op")


async def latency_through_engine() -> Figures:
    return await _latency("timed")


async def _latency(workflow: str) -> Figures:
    medians = []
    async with stack(workflow, training=None) as run:
        groups = run.reader().groups()
        for _ in range(REPEATS):
            times = []
            for _ in range(30):
                waiting = asyncio.ensure_future(anext(groups))
                await asyncio.sleep(0.03)
                began = time.perf_counter()
                await run.submit(reference_tasks(1))
                await waiting
                times.append((time.perf_counter() - began) * 1000)
            medians.append(statistics.median(times))
    return {"ms": medians}


async def backlog() -> Figures:
    """Measure the CPU that a small task takes once it is queued, with 10,000 and then 1,000,000 waiting behind it."""
    figures: Figures = {}
    # A staleness bound of 0 pauses the run while the queue is filled, so that the filling is not counted.
    settings = {"training": {"groups_per_step": 8 * BATCH, "max_staleness": 0}, "sampling": {"max_tokens": 8}}
    async with stack(**settings) as run:
        steps, measured = run.reader().steps(), 8 * BATCH
        await produce(run, small_tasks, measured)
        step = await anext(steps)
        for waiting in (10_000, 1_000_000):
            for _ in range(REPEATS):
                while (lacking := waiting + measured - (await run.status())["queued"]) > 0:
                    await run.submit(small_tasks(min(lacking, 20_000)))
                await step.ack()
                cpu = cpu_seconds()
                await run.publish_weights(None, step=step.number)
                step = await anext(steps)
                figures.setdefault(f"cpu_s_per_1000_at_{waiting}", []).append((cpu_seconds() - cpu) / measured * 1000)
    return figures
