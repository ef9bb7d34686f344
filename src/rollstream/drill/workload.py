"""The drill's tasks, workflow and reward. A task's correct result follows from the task and its samples' seeds."""

import asyncio
import os
import time
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollstream.drill import event_log
from rollstream.wire import Experience, Task
from rollstream.workflows.context import Context

SAMPLES = 4
TOKENS = 32
MAX_STALENESS = 4
LARGE_MEGABYTES = (3, 3, 4, 6, 10, 20)
"""The sizes from which a large group's is drawn."""
_STRAGGLER_SECONDS = 0.6

SETTINGS: dict[str, Any] = {
    "engine": {"kind": "sim", "count": 2, "args": {"latency": 0.3, "spread": 0.3}},
    "sampling": {"max_tokens": TOKENS},
    "workflow": {"answer": f"{__name__}:answer", "outside": "outside"},
    "reward": {"in_runner": f"{__name__}:grade", "by_scorer": {"use": f"{__name__}:grade", "where": "scorer"}},
    "scorers": {"count": 2},
    "gateway": {"port": 0},
    "runners": {"count": 2, "slots": 256},
    # Each task has two slices, so that it can be half committed when a fault comes.
    "scheduler": {"slice_size": SAMPLES // 2},
}

_starts = cache(lambda folder: event_log.starts(Path(folder)))


def make_batch(
    numbers: range, folder: Path, *, indirect: bool, stragglers: bool = False, megabytes: int = 0
) -> list[Task]:
    """Build a batch of tasks with these numbers.

    With `indirect`, an agent runs the first task through the gateway, and a scorer grades the last. With
    `stragglers`, each task's last sample starts late, and so may get other weights than the rest. `megabytes` makes the
    last task's group that large.
    """
    tasks = [Task(id=str(n), prompt=f"drill question {n}", n=SAMPLES, data={"folder": str(folder)}) for n in numbers]
    if indirect:
        tasks[0].workflow, tasks[-1].reward = "outside", "by_scorer"
    if stragglers:
        for task in tasks:
            task.data["delay"] = _STRAGGLER_SECONDS
    if megabytes and tasks[-1].workflow != "outside":
        tasks[-1].data["megabytes"] = megabytes
    return tasks


def log_start(task: Task, ctx: Context) -> None:
    _starts(task.data["folder"]).add(event_log.Start(task.id, ctx.sample, os.getpid(), time.time()))


async def answer(task: Task, ctx: Context) -> Experience:
    """Run the drill's workflow: log the start of the sample, and generate one reply."""
    log_start(task, ctx)
    if ctx.sample == SAMPLES - 1 and (delay := task.data.get("delay")):
        await asyncio.sleep(delay)
    chat = ctx.chat(task.messages)
    await chat.generate()
    experience = chat.experience()
    experience.arrays = expected_arrays(task, ctx.seed)
    return experience


def expected_arrays(task: Task, seed: int) -> dict[str, NDArray[Any]]:
    """Return a sample's further arrays. A large group's have random numbers, so that a misplaced piece shows."""
    if not (width := task.data.get("megabytes", 0) * 10**6 // (SAMPLES * TOKENS * 4)):
        return {}
    return {"noise": np.random.default_rng(seed).random((TOKENS, width), np.float32)}


async def grade(response: str, task: Task) -> float:
    return expected_reward(response, task)


def expected_reward(response: str, task: Task) -> float:
    """Return a reward that is a checksum of the task and the reply, so that one given to the wrong sample shows."""
    return zlib.crc32(f"{task.id} {response}".encode()) % 1024 / 1024
