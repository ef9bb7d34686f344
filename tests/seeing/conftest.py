import asyncio
from contextlib import AsyncExitStack

import pytest

from rollstream.stack.visit import Visit
from rollstream.store.history import History
from rollstream.tasking import cancel
from rollstream.ui.server import serving
from rollstream.ui.view import View
from tests.support.waiting import eventually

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
    """Hangs, fails or takes a second turn, as each task's data says."""
    (tmp_path / "obedient.py").write_text(WORKFLOWS)
    return "obedient.py:solve"


@pytest.fixture
async def dashboard(rig):
    """`await dashboard(rig)` serves that run's page on a free port, and returns its URL."""
    async with AsyncExitStack() as exits:

        async def serve(started, config=None, **options):
            view = View(config or started.config)
            store = await started.new_store()
            looking = asyncio.create_task(view.look(Visit(store, History(store.log, view._config.dir), False)))
            exits.push_async_callback(cancel, looking)
            await eventually(lambda: view._run)
            return await exits.enter_async_context(serving(view, "127.0.0.1", 0, **options))

        yield serve
