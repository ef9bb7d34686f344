"""Benchmarks of memory, encoded size, start-up time and idle CPU."""

import asyncio
import json
import subprocess
import sys
import time

import rollstream as rs
from benchmarks.baselines import idle_shares, scratch
from benchmarks.harness import REPEATS, Figures, reference_tasks, resident_mib, small_tasks, stack
from benchmarks.throughput import BATCH
from benchmarks.workflows import PROMPT, RESPONSE, SAMPLES, reference_sample
from rollstream.wire import encode_group

_SERVICES = ("scheduler", "pipeline", "runner", "engine", "supervisor")
_FIRST_GROUP = """
import json, sys, time
import rollstream as rs

began = time.perf_counter()
with rs.start({"dir": sys.argv[1], "engine": {"kind": "sim"}}) as run:
    run.submit([rs.Task(prompt="2+2?", n=8)])
    next(iter(run.reader().groups(timeout=60)))
    print(json.dumps({"seconds": [time.perf_counter() - began]}))
"""


async def in_flight() -> Figures:
    """Measure the runners' resident memory with 10,000 samples in flight."""
    sizes = []
    async with stack(engine={"kind": "sim", "args": {"latency": 500}}, runners={"count": 2, "slots": 5000}) as run:
        for _ in range(REPEATS):
            batch = await run.submit(reference_tasks(10_000 // SAMPLES))
            while (await run.status())["engines"]["in_flight"] < 10_000:
                await asyncio.sleep(0.2)
            sizes.append(await resident_mib(run, "runner"))
            await batch.cancel()
            while (await run.status())["engines"]["in_flight"]:
                await asyncio.sleep(0.2)
    return {"runner_mib": sizes}


async def million() -> Figures:
    """Measure resident memory after each 100,000 small tasks, with the producer a few batches ahead of the reader."""
    readings: Figures = {"processes": [], "redis": []}
    async with stack(sampling={"max_tokens": 8}, training={"groups_per_step": BATCH}) as run:
        for _ in range(4):
            await run.submit(small_tasks(BATCH))
        async for step in run.reader().steps():
            await step.ack()
            await run.submit(small_tasks(BATCH))
            if step.number * BATCH // 100_000 > len(readings["redis"]):
                readings["processes"].append(await resident_mib(run, *_SERVICES))
                readings["redis"].append(await resident_mib(run, "redis"))
            if len(readings["redis"]) == 10:
                break
    halves = {"early": slice(5), "late": slice(5, None)}
    return {f"{name}_{half}_mib": sizes[part] for name, sizes in readings.items() for half, part in halves.items()}


async def wire() -> Figures:
    """Measure an encoded group's size relative to its raw arrays, without and with the replies' text."""
    experiences = [reference_sample(sample) for sample in range(SAMPLES)]
    for sample, experience in enumerate(experiences):
        experience.sample, experience.seed, experience.advantage = sample, 1 << 61, 0.5
    group = rs.Group(
        batch_id="train-1", task=rs.Task(id="1", prompt="word" * PROMPT, n=SAMPLES), experiences=experiences
    )
    raw = 4 * PROMPT + SAMPLES * RESPONSE * 8
    without_text = len(encode_group(group)) / raw
    for experience in experiences:
        experience.response = "word" * RESPONSE
    return {"ratio": [without_text], "ratio_with_text": [len(encode_group(group)) / raw]}


async def start_up() -> Figures:
    """Time `import rollstream` and `rollstream --help`."""

    def seconds(*words: str) -> float:
        began = time.perf_counter()
        subprocess.run([sys.executable, *words], check=True, capture_output=True)
        return time.perf_counter() - began

    return {
        "import_s": [seconds("-c", "import rollstream") for _ in range(REPEATS)],
        "help_s": [seconds("-m", "rollstream", "--help") for _ in range(REPEATS)],
    }


async def first_group() -> Figures:
    """Time a new run from `rs.start` to its first group, and Ray's own start, in turns.

    Each is timed in a new process, so that the imports that `rs.start` makes count too.
    """

    def seconds(*words: str) -> list[float]:
        printed = subprocess.run([sys.executable, *words], check=True, stdout=subprocess.PIPE).stdout
        return list(json.loads(printed.splitlines()[-1])["seconds"])

    figures: Figures = {"stack_s": [], "ray_s": []}
    for _ in range(REPEATS):
        figures["ray_s"] += seconds("-m", "benchmarks.baselines.ray_start")
        with scratch() as folder:
            figures["stack_s"] += seconds("-c", _FIRST_GROUP, str(folder / "run"))
    return figures


async def idle() -> Figures:
    """Measure an idle stack's CPU use. That includes Ray's own, which the baseline `idle_ray` measures."""
    async with stack() as run:
        await (await run.submit(reference_tasks(8))).wait()
        return {"percent_of_a_core": await idle_shares()}
