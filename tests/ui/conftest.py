"""The fixture that serves a run's dashboard."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from rollstream.stack.open_run import OpenRun
from rollstream.store.log.history import History
from rollstream.ui.server import serving
from rollstream.ui.view import View
from rollstream.util.aio import cancel
from tests.support.waiting import eventually


@pytest.fixture
async def dashboard(rig):
    """Yield a function that serves a started rig's dashboard on a free port, and returns its URL."""
    async with AsyncExitStack() as exits:

        async def serve(started, config=None, **options):
            view = View(config or started.config)
            store = await started.new_store()
            watching = asyncio.create_task(view.watch(OpenRun(store, History(store.log, view._config.dir), False)))
            exits.push_async_callback(cancel, watching)
            await eventually(lambda: view._run)
            return await exits.enter_async_context(serving(view, "127.0.0.1", 0, **options))

        yield serve
