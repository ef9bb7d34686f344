"""The benchmarks of large groups: a stream of 100 MB ones against plain Redis, and one of 1 GB among small ones."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

import psutil
from redis.asyncio import Redis

import rollstream as rs
from benchmarks.baselines import cpu_seconds, redis_server, scratch
from benchmarks.baselines.bare import connect
from benchmarks.harness import REPEATS, Figures, peak_bytes, stack
from benchmarks.workflows import SAMPLES, random_share
from rollstream.client.run import AsyncRun
from rollstream.cluster.address import resolve
from rollstream.store.blobs.reference import INLINE_BYTES, SCRIPT_BYTES
from rollstream.wire.codec import new_buffer

SIZE = 10**9
STREAMED_SIZE, STREAMED_GROUPS = 10**8, 6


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


async def _write_and_read(server: Redis, data: bytes, groups: int) -> None:
    """Write, read and delete `data` once for each group, in pieces, which is faster than as one value.

    The writer and the reader run at once, as a run's processes do.
    """
    starts, at_once, view = range(0, len(data), INLINE_BYTES), SCRIPT_BYTES // INLINE_BYTES, memoryview(data)
    commands = [starts[first : first + at_once] for first in range(0, len(starts), at_once)]
    written: asyncio.Queue[str] = asyncio.Queue(1)

    async def write() -> None:
        for key in map(str, range(groups)):
            for some in commands:
                await server.hset(key, mapping={start: view[start : start + INLINE_BYTES] for start in some})
            await written.put(key)

    async def read() -> None:
        for _ in range(groups):
            key, found = await written.get(), new_buffer(len(data))
            for some in commands:
                for start, piece in zip(some, await server.hmget(key, list(some)), strict=True):
                    found[start : start + INLINE_BYTES] = piece
            await server.unlink(key)

    await asyncio.gather(write(), read())


async def groups_of_100_mb() -> Figures:
    """Measure groups of 100 MB from the producer to the reader and the archive, in turns with the same in plain Redis.

    Both servers sync every write. Each side makes its random data beforehand.
    """
    data = b"".join(random_share(STREAMED_SIZE, SAMPLES, sample).tobytes() for sample in range(SAMPLES))
    figures: Figures = {}
    with scratch() as folder, redis_server(folder, durable=True) as url:
        async with connect(url) as server, stack("sized_once", training={"groups_per_step": 1}) as run:
            reader = run.reader()
            steps = reader.steps(timeout=120)

            async def deliver(groups: int) -> None:
                tasks = [rs.Task(prompt="large", n=SAMPLES, data={"bytes": STREAMED_SIZE}) for _ in range(groups)]
                await run.submit(tasks)
                for _ in tasks:
                    step = await anext(steps)
                    if sum(experience.arrays["routes"].nbytes for experience in step.experiences) != len(data):
                        raise RuntimeError("a group was delivered without all of its bytes")
                    await step.ack()
                await reader.state_dict()  # This returns once everything is archived.

            sides: dict[str, Callable[[int], Awaitable[None]]] = {"ours": deliver}
            sides["plain"] = partial(_write_and_read, server, data)
            for move in sides.values():
                await move(2)  # The warm-up gives each of the two runners a task.
            for name, move in [*sides.items()] * REPEATS:
                cpu, began = cpu_seconds(), time.perf_counter()
                await move(STREAMED_GROUPS)
                rate = STREAMED_GROUPS * len(data) / 1e6 / (time.perf_counter() - began)
                figures.setdefault(f"{name}_mb_per_s", []).append(rate)
                figures.setdefault(f"{name}_cpu_s_per_group", []).append((cpu_seconds() - cpu) / STREAMED_GROUPS)
    return figures
