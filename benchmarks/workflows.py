"""The workflows that the benchmarks run."""

import asyncio
import functools
import time

import numpy as np

import rollstream as rs

PROMPT, RESPONSE, SAMPLES = 256, 768, 8
SHORT = 0.2
"""The seconds that a short task takes."""
GPU_TOKENS_PER_S = 40
"""The speed that is assumed for one reply on a busy GPU."""

_random = np.random.default_rng(0)
_PROMPT_IDS = _random.integers(0, 150_000, PROMPT, dtype=np.int32)
_RESPONSE_IDS = _random.integers(0, 150_000, (SAMPLES, RESPONSE), dtype=np.int32)
_LOGPROBS = -_random.random((SAMPLES, RESPONSE), dtype=np.float32)


def reference_sample(sample: int) -> rs.Experience:
    """Return a fixed experience of PROMPT prompt tokens and RESPONSE response tokens."""
    return rs.Experience(
        prompt_ids=_PROMPT_IDS,
        response_ids=_RESPONSE_IDS[sample],
        logprobs=_LOGPROBS[sample],
        spans=[(0, RESPONSE, 0)],
        reward=float(sample % 2),
    )


async def no_op(task: rs.Task, ctx: rs.Context) -> rs.Experience:
    """Return a fixed experience without calling an engine, like the baselines' no-op."""
    return reference_sample(ctx.sample)


async def sleeping(task: rs.Task, ctx: rs.Context) -> rs.Experience:
    """Sleep in the runner, as the peer's 200 ms task does, and return a fixed experience without calling an engine."""
    await asyncio.sleep(SHORT)
    return reference_sample(ctx.sample)


async def timed(task: rs.Task, ctx: rs.Context) -> rs.Experience:
    """Generate one reply, and record when it arrived."""
    chat = ctx.chat(task.messages)
    await chat.generate()
    return chat.experience(float(ctx.sample % 2), info={"answered": time.time()})


def random_share(task_bytes: int, n: int, sample: int) -> np.ndarray:
    """Return one sample's share of a task's bytes, of random data, as a per-token array."""
    return np.random.default_rng(sample).integers(0, 2**62, (RESPONSE, task_bytes // n // RESPONSE // 8))


_cached_share = functools.lru_cache(SAMPLES)(random_share)


async def sized(task: rs.Task, ctx: rs.Context) -> rs.Experience:
    """Return an experience with its share of the task's `bytes`, of random data, as a per-token array."""
    experience = reference_sample(ctx.sample)
    experience.arrays["routes"] = await asyncio.to_thread(random_share, task.data["bytes"], task.n, ctx.sample)
    return experience


async def sized_once(task: rs.Task, ctx: rs.Context) -> rs.Experience:
    """Return what `sized` does, but make the data only for a runner's first task."""
    experience = reference_sample(ctx.sample)
    experience.arrays["routes"] = _cached_share(task.data["bytes"], task.n, ctx.sample)
    return experience
