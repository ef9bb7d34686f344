"""`rs.start`: a stack that belongs to a script or a notebook."""

import asyncio
from collections.abc import Iterable
from contextlib import AsyncExitStack

from rollstream.client.opening import Opening, blocking
from rollstream.client.run import AsyncRun, Run
from rollstream.cluster.address import resolve
from rollstream.config import ConfigSource, load_config
from rollstream.monitoring.waiting import Wait
from rollstream.stack.stack import Stack, running
from rollstream.util.aio import race


def start_async(config: ConfigSource, *, overrides: Iterable[str] = ()) -> Opening:
    """Start or resume the whole stack, and connect once its engines and runners are up. Closing stops it."""

    async def open_() -> AsyncRun:
        loaded = load_config(config, overrides)
        async with AsyncExitStack() as exits:
            stack = await exits.enter_async_context(running(loaded))
            await race(stack.failed(), ready(stack))
            return AsyncRun(stack.store, loaded.dir, resolve(loaded), exits.pop_all())

    return Opening(open_)


def start(config: ConfigSource, *, overrides: Iterable[str] = ()) -> Run:
    """The blocking form of `start_async`."""
    return blocking(start_async(config, overrides=overrides))


async def ready(stack: Stack) -> None:
    wait = Wait(stack.store, "the stack to start", None)
    while True:
        fleet = [process for process in await stack.store.registry.processes() if process.role in ("runner", "engine")]
        if fleet and all(process.state == "up" for process in fleet):
            return
        await wait.check()
        await asyncio.sleep(0.1)
