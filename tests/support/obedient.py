"""A workflow that hangs, fails or takes a second turn on request, for the tests of what operators see."""

import pytest

WORKFLOWS = """
import asyncio

async def solve(task, ctx):
    ctx.published["phase"] = task.data.get("phase", "thinking")
    if task.data.get("hang"):
        await asyncio.Future()
    if task.data.get("fail"):
        raise ValueError(task.data["fail"])
    chat = ctx.chat(task.messages)
    await chat.generate()
    if task.data.get("then"):
        chat.add("user", task.data["then"])
        await chat.generate()
    return chat.experience(reward=float(ctx.sample % 2))
"""


@pytest.fixture
def workflow(tmp_path):
    """Write a workflow that hangs, fails or takes a second turn, as each task's data says, and return its spec."""
    (tmp_path / "obedient.py").write_text(WORKFLOWS)
    return "obedient.py:solve"
