"""The drill's tasks, workflow and reward. A task's right result follows from the task and its samples' seeds."""

import os
import time
import zlib
from functools import cache
from pathlib import Path
from typing import Any

from rollstream.drill import event_log
from rollstream.wire import Experience, Task
from rollstream.workflows.context import Context

SAMPLES = 4
TOKENS = 32

SETTINGS: dict[str, Any] = {
    "engine": {"kind": "sim", "count": 2, "args": {"latency": 0.3, "spread": 0.3}},
    "sampling": {"max_tokens": TOKENS},
    "workflow": {"answer": f"{__name__}:answer", "outside": "outside"},
    "reward": {"in_runner": f"{__name__}:grade", "by_scorer": {"use": f"{__name__}:grade", "where": "scorer"}},
    "scorers": {"count": 2},
    "gateway": {"port": 0},
    "runners": {"count": 2, "slots": 256},
    # Two slices to a task, so that a task can be half committed when a fault comes.
    "scheduler": {"slice_size": SAMPLES // 2},
}

_starts = cache(lambda folder: event_log.starts(Path(folder)))


def make_batch(numbers: range, folder: Path, *, detours: bool) -> list[Task]:
    """With `detours`, an agent plays the first task through the gateway, and a scorer grades the last."""
    tasks = [Task(id=str(n), prompt=f"drill question {n}", n=SAMPLES, data={"folder": str(folder)}) for n in numbers]
    if detours:
        tasks[0].workflow, tasks[-1].reward = "outside", "by_scorer"
    return tasks


async def answer(task: Task, ctx: Context) -> Experience:
    _starts(task.data["folder"]).add(event_log.Start(task.id, ctx.sample, os.getpid(), time.time()))
    chat = ctx.chat(task.messages)
    await chat.generate()
    return chat.experience()


async def grade(response: str, task: Task) -> float:
    return right_reward(response, task)


def right_reward(response: str, task: Task) -> float:
    """As good as a checksum, so that a reward which reaches the wrong sample shows."""
    return zlib.crc32(f"{task.id} {response}".encode()) % 1024 / 1024
