"""Benchmarks of throughput, latency and CPU cost, from the producer to the reader and the archive."""

import asyncio
import statistics
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

from redis.asyncio import Redis

import rollstream as rs
from benchmarks.baselines import cpu_seconds
from benchmarks.baselines.bare import connect
from benchmarks.harness import REPEATS, Figures, reference_tasks, small_tasks, stack
from benchmarks.workflows import GPU_TOKENS_PER_S, RESPONSE, SAMPLES
from rollstream.client.run import AsyncRun
from rollstream.cluster.address import resolve

BATCH = 512


async def produce(run: AsyncRun, make: Callable[[int], list[rs.Task]], count: int) -> None:
    for _ in range(count // BATCH):
        await run.submit(make(BATCH))


async def consume(steps: AsyncIterator[rs.Step], count: int) -> None:
    while count > 0:
        step = await anext(steps)
        count -= len(step.groups)
        await step.ack()


async def _costs(server: Redis) -> dict[str, float]:
    """Return running totals, each in the unit of the figure that it gives for one task."""
    info = await server.info()
    return {
        "cpu_s_per_1000": cpu_seconds() * 1000,
        "redis_cpu_us": sum(info[f"used_cpu_{part}"] for part in ("user", "sys", "user_children", "sys_children"))
        * 1e6,
        "redis_commands": info["total_commands_processed"],  # Those in scripts count too.
        "redis_kb_in": info["total_net_input_bytes"] / 1000,
        "redis_kb_out": info["total_net_output_bytes"] / 1000,
    }


async def _rate(workflow: str, durable: bool, count: int, **settings: Any) -> Figures:
    figures: Figures = {"tasks_per_s": []}
    async with stack(workflow, durable=durable, **settings) as run:
        assert run.config
        reader = run.reader()
        steps = reader.steps()
        async with connect(resolve(run.config).redis) as server:
            for size in [BATCH, *[count] * REPEATS]:
                before, began = await _costs(server), time.perf_counter()
                await asyncio.gather(produce(run, reference_tasks, size), consume(steps, size))
                await reader.state_dict()  # This returns once everything is archived.
                figures["tasks_per_s"].append(size / (time.perf_counter() - began))
                for name, total in (await _costs(server)).items():
                    figures.setdefault(name, []).append((total - before[name]) / size)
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


async def tasks_at_gpu_speed() -> Figures:
    """Measure what such tasks cost if their replies take as long as on a GPU, so that journals record them."""
    engine = {"kind": "sim", "args": {"latency": RESPONSE / GPU_TOKENS_PER_S}}
    return await _rate("timed", True, BATCH, engine=engine, runners={"count": 2, "slots": BATCH * SAMPLES // 2})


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


async def _costs_at_backlog(waiting: int) -> AsyncGenerator[float, None]:
    """Start a run, and yield its CPU seconds for 1,000 small tasks that have this many behind them, in each round."""
    measured = 4 * BATCH
    # A staleness bound of 0 pauses the run while the queue is filled, so that the filling is not counted.
    async with stack(training={"groups_per_step": measured, "max_staleness": 0}, sampling={"max_tokens": 8}) as run:
        steps = run.reader().steps()
        await produce(run, small_tasks, measured)
        step = await anext(steps)
        while True:
            while (lacking := waiting + measured - (await run.status())["queued"]) > 0:
                await run.submit(small_tasks(min(lacking, 20_000)))
            await step.ack()
            cpu = cpu_seconds()
            await run.publish_weights(None, step=step.number)
            step = await anext(steps)
            yield (cpu_seconds() - cpu) / measured * 1000


async def backlog() -> Figures:
    """Measure a queued task's CPU time with 10,000 and with 1,000,000 behind it, in two runs that take turns."""
    figures: Figures = {}
    async with aclosing(_costs_at_backlog(10_000)) as short, aclosing(_costs_at_backlog(1_000_000)) as long:
        for waiting, costs in [(10_000, short), (1_000_000, long)] * (1 + REPEATS):
            figures.setdefault(f"cpu_s_per_1000_at_{waiting}", []).append(await anext(costs))
    return {name: values[1:] for name, values in figures.items()}  # The first is the warm-up.
