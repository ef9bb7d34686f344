"""Benchmarks of how busy the engines are kept. Their generation times are simulated."""

import asyncio
import time
from itertools import pairwise

from benchmarks.harness import REPEATS, Figures, reference_tasks, stack
from benchmarks.throughput import consume
from benchmarks.workflows import SAMPLES, SHORT
from rollstream.engines.sim import SimArgs


async def _short(workflow: str) -> Figures:
    """Measure the ideal time for 32 rounds of 4 tasks, as a percent of the time from submitting to reading them."""
    rounds, at_once, shares = 32, 4, []
    settings = {
        "engine": {"kind": "sim", "args": {"latency": SHORT}},
        "runners": {"count": 2, "slots": at_once * SAMPLES // 2},
        "training": {"groups_per_step": at_once},
    }
    async with stack(workflow, **settings) as run:
        steps = run.reader().steps()
        for count in [at_once, *[rounds * at_once] * REPEATS]:
            began = time.perf_counter()
            await run.submit(reference_tasks(count))
            await consume(steps, count)
            shares.append(100 * rounds * SHORT / (time.perf_counter() - began))
    return {"percent": shares[1:]}  # The first is the warm-up.


async def short_tasks() -> Figures:
    return await _short("sleeping")


async def short_tasks_through_engine() -> Figures:
    return await _short("timed")


async def long_tail() -> Figures:
    """Measure the share of slot time that goes to generating, in back-to-back windows with work always queued.

    Only the simulated generation counts as busy: the way to the engine and back does not.
    """
    slots, warm_up, window, args = 2048, 3, 3, {"latency": 2, "spread": 0.6}
    sim, spans = SimArgs(**args), []
    count = int((warm_up + REPEATS * window + 2 * sim.latency) * slots / sim.latency / SAMPLES)
    async with stack(engine={"kind": "sim", "args": args}, runners={"count": 2, "slots": slots // 2}) as run:
        await run.submit(reference_tasks(count))
        began = time.time()
        await run.end_of_data()
        async for step in run.reader().steps():
            spans += [(e.info["answered"] - sim.seconds(e.seed), e.info["answered"]) for e in step.experiences]
            await step.ack()
    edges = [began + warm_up + index * window for index in range(REPEATS + 1)]
    busy = [sum(max(0, min(end, b) - max(start, a)) for start, end in spans) for a, b in pairwise(edges)]
    return {"percent": [100 * seconds / (slots * window) for seconds in busy]}


async def _steps_per_hour(max_staleness: int, training_time: float | None) -> tuple[list[float], float, int]:
    """Return the rates, the mean wait for a step, and the number of groups dropped or over the staleness bound.

    Each training step takes `training_time` seconds, or by default as long as the wait for that step.
    """
    groups, warm_up, window = 32, 4, 6
    settings = {
        "engine": {"kind": "sim", "args": {"latency": 0.15, "spread": 0.6}},
        "runners": {"count": 2, "slots": groups * SAMPLES // 2},
        "training": {"groups_per_step": groups, "max_staleness": max_staleness},
    }
    async with stack(**settings) as run:
        await run.submit(reference_tasks(rejected := groups * (warm_up + REPEATS * window)))
        await run.end_of_data()
        ends, generating = [time.perf_counter()], []
        async for step in run.reader().steps():
            generating.append(time.perf_counter() - ends[-1])
            # Version N is published after step N, so step N + 1 of an on-policy run has it.
            oldest = [min(span[2] for each in group.experiences for span in each.spans) for group in step.groups]
            rejected -= sum(step.number - 1 - version <= max_staleness for version in oldest)
            # At a bound of 0, each training step takes just as long as its generation did.
            await asyncio.sleep(training_time or generating[-1])
            await run.publish_weights(None, step=step.number, in_flight=True)
            await step.ack()
            ends.append(time.perf_counter())
    rates = [3600 * window / (end - start) for start, end in pairwise(ends[warm_up::window])]
    return rates, sum(generating[warm_up:]) / len(generating[warm_up:]), rejected


async def staleness() -> Figures:
    """Compare steps per hour at staleness bounds of 0 and 2, with training as slow as generation."""
    synchronous, generation, over_at_0 = await _steps_per_hour(0, None)
    overlapped, _, over_at_2 = await _steps_per_hour(2, generation)
    return {"steps_per_hour_at_0": synchronous, "steps_per_hour_at_2": overlapped, "dropped": [over_at_0 + over_at_2]}
