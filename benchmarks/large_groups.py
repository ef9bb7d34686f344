"""The benchmark of one very large group among small ones: its time, each process's memory, and the longest script."""

import asyncio
import time

import psutil
from redis.asyncio import Redis

import rollstream as rs
from benchmarks.harness import REPEATS, Figures, peak_bytes, stack
from benchmarks.workflows import SAMPLES
from rollstream.client.run import AsyncRun
from rollstream.cluster.address import resolve

SIZE = 10**9


async def _among_small_groups(run: AsyncRun) -> dict[str, float]:
    """Have one large group delivered, read and archived, while small ones are rolled out one after another."""
    waits = []

    async def roll_small_groups() -> None:
        while True:
            began = time.monotonic()
            await (await run.submit([rs.Task(prompt="small", n=SAMPLES, data={"bytes": 0})])).wait()
            waits.append(time.monotonic() - began)

    small, reader, began = asyncio.create_task(roll_small_groups()), run.reader(), time.monotonic()
    await run.submit([rs.Task(id="large", prompt="large", n=SAMPLES, data={"bytes": SIZE})])
    async for step in reader.steps(timeout=600):
        await step.ack()
        if step.groups[0].task_id == "large":
            break
    seconds = time.monotonic() - began
    assert sum(experience.arrays["routes"].nbytes for experience in step.experiences) > 0.99 * SIZE
    await reader.state_dict()
    while (await run.status())["bytes"] > SIZE / 2:
        await asyncio.sleep(0.1)
    small.cancel()
    return {"seconds": seconds, "small_groups": len(waits), "longest_small_s": max(waits)}


async def large_group() -> Figures:
    """Measure a group of 1 GB on its way from one runner to the trainer and the archive, in a new run each time."""
    figures: Figures = {}
    for _ in range(REPEATS):
        settings = {"training": {"groups_per_step": 1}, "runners": {"count": 1}, "scheduler": {"slice_size": SAMPLES}}
        async with stack("sized", **settings) as run:
            assert run.config
            server = Redis.from_url(resolve(run.config).redis, protocol=2)
            await server.config_set("slowlog-log-slower-than", 1000, "slowlog-max-len", 100_000)
            found = await _among_small_groups(run)
            slowest = max(entry["duration"] for entry in await server.slowlog_get(100_000))
            await server.aclose()
            pids = {process["role"]: process["pid"] for process in (await run.status())["processes"]}
            pids["reader"] = psutil.Process().pid
            found |= {
                f"{role}_peak": peak_bytes(pids[role]) / SIZE for role in ("runner", "pipeline", "redis", "reader")
            }
            for name, value in (found | {"longest_command_ms": slowest / 1000}).items():
                figures.setdefault(name, []).append(value)
    return figures
