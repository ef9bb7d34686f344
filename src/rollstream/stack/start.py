"""`rs.start`: starts a run's services from a script or a notebook, which then owns them."""

import asyncio
from collections.abc import Iterable
from contextlib import AsyncExitStack

from rollstream.client.gpu_sharing import SharedGpuWarning, is_starting
from rollstream.client.opening import Opening, open_blocking
from rollstream.client.run import AsyncRun, Run
from rollstream.cluster.address import resolve
from rollstream.cluster.ids import replicas_of
from rollstream.config import ConfigSource, load_config
from rollstream.monitoring.waiting import Wait
from rollstream.stack.stack import Stack, running
from rollstream.util.aio import race
from rollstream.util.gpus import free_gpu_cache


def start_async(config: ConfigSource, *, overrides: Iterable[str] = (), fresh: bool = False) -> Opening:
    """The asyncio twin of `start`. It returns an `Opening`: await that, or use it in `async with`."""

    async def open_() -> AsyncRun:
        loaded = load_config(config, overrides)
        if loaded.engine.colocate:
            free_gpu_cache()
        async with AsyncExitStack() as exits:
            stack = await exits.enter_async_context(running(loaded, fresh=fresh))
            await race(stack.failed(), _wait_until_up(stack))
            await SharedGpuWarning(stack.store).check_default(is_trainer=True)
            return AsyncRun(stack.store, loaded.dir, resolve(loaded), exits.pop_all())

    return Opening(open_)


def start(config: ConfigSource, *, overrides: Iterable[str] = (), fresh: bool = False) -> Run:
    """Start or resume a run's services, and connect once its engines and runners are up. Closing the run stops them.

    Args:
        config: The path of a YAML file, a mapping with the same keys, or a `Config`. Paths in it are relative to the
            file, or for a mapping to the current folder.
        overrides: Changes to the config, each `key=value` as on the command line, such as `tasks.n=8`.
        fresh: Whether to [start over](experiments.md#start-over). Any run in the folder is set aside, whole.

    Raises:
        InputError: The config is invalid, or changes what the data of the run that it resumes means. Or the
            run is up already.
        RollstreamError: A service, an engine or a runner could not start.
    """
    return open_blocking(start_async(config, overrides=overrides, fresh=fresh))


async def _wait_until_up(stack: Stack) -> None:
    """Wait until every engine and runner is up."""
    wait, wanted = Wait(stack.store, "the stack to start", None), set(map(str, replicas_of(stack.config)))
    while True:
        actors = [process for process in await stack.store.registry.processes() if process.role in ("runner", "engine")]
        if wanted <= {actor.name for actor in actors} and not any(map(is_starting, actors)):
            return
        await wait.check()
        await asyncio.sleep(0.1)
