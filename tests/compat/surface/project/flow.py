"""The user's code of the live run."""

import asyncio
from pathlib import Path


async def gated(task, ctx):
    """Fail one task, and keep the other running until the file `finish` appears."""
    if task.id.endswith("broken"):
        raise ValueError("this task always fails")
    while not Path(__file__).with_name("finish").exists():
        await asyncio.sleep(0.02)
    chat = ctx.chat(task.messages)
    await chat.generate()
    return chat.experience()


def by_sample(response, task, experience):
    """Rewards that differ within each group, so that no operator filters it."""
    return experience.sample % 2


def echo(text: str) -> str:
    """Say it again."""
    return text
