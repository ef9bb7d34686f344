"""The user's code of a stored run. While it is recorded, files in `gates/` hold or fail the tasks that they name."""

import asyncio
import time
from pathlib import Path

import numpy as np

import rollstream as rs

GATES = Path(__file__).with_name("gates")


async def solve(task: rs.Task, ctx: rs.Context, again: str = ""):
    if (GATES / f"fail-{task.id}").exists():
        raise ValueError("the workflow is broken")
    while (GATES / f"hold-{task.id}-{ctx.sample}").exists():
        await asyncio.sleep(0.02)
    chat = ctx.chat(task.messages)
    await chat.generate()
    if again:
        chat.add("user", again)
        await chat.generate()
    experience = chat.experience(metrics={"sample": ctx.sample}, info={"again": again})
    experience.arrays["halves"] = np.arange(len(experience.response_ids), dtype=np.float32) / 2
    return experience


def grade(response: str, task: rs.Task, bonus: float = 0) -> float:
    if (GATES / f"fail-reward-{task.id}").exists():
        raise ValueError("the reward is broken")
    while (GATES / f"hold-reward-{task.id}").exists():
        time.sleep(0.02)
    return rs.rewards.math(response, task) + bonus
