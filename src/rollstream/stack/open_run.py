"""Opens a run's store for a command, whether the run is up or stopped."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from rollstream.client.connect import open_store
from rollstream.cluster.address import not_up, read_address, resolve
from rollstream.config import Config
from rollstream.errors import InputError, UnavailableError
from rollstream.stack.embedded import server_command
from rollstream.stack.folder import in_use
from rollstream.stack.stack import open_stack, until_failure
from rollstream.stack.supervision.runtime import scratch_dir
from rollstream.stack.supervision.supervisor import Service, Supervisor
from rollstream.store import Store
from rollstream.store.log.archive import Archive
from rollstream.store.log.history import History
from rollstream.store.recovery.resume import check_folder, view
from rollstream.util.aio import race

_RETRY_TIMEOUT = 5.0


@dataclass(frozen=True)
class OpenRun:
    """A run that a command has opened."""

    store: Store
    history: History
    stopped: bool
    """Whether the run is stopped, so that its embedded server was started only for this command."""


@asynccontextmanager
async def open_run(config: Config, *, write: bool = False) -> AsyncIterator[OpenRun]:
    """Open a run. A stopped run's embedded server is started temporarily, on a copy of its data unless `write`."""
    async with AsyncExitStack() as exits:
        stopped = config.redis == "embedded" and not in_use(config.dir)
        if stopped and write:
            store = (await exits.enter_async_context(open_stack(config))).store
        else:
            store = await (_open_copy(config, exits) if stopped else _open_live(config, write))
            exits.push_async_callback(store.close)
            await check_folder(store, config)
        yield OpenRun(store, History(store.log, config.dir), stopped)


async def _open_live(config: Config, write: bool) -> Store:
    """Connect to an external Redis, or to the embedded one of a stack that is up or starting."""
    for _ in range(100):
        if (url := resolve(config).redis) != "embedded":
            # A writer may come before the services do, but must not change how a running stack is paced.
            with suppress(*([InputError] if write else [])):
                return await open_store(url, config.name, _RETRY_TIMEOUT, wait_for_run=False)
            return await open_store(url, config.name, _RETRY_TIMEOUT, config)
        await asyncio.sleep(0.1)
    if read_address(config).is_out_of_reach:
        raise not_up(config)
    raise UnavailableError(f"{config.dir} is in use, but its Redis has not come up")


async def _open_copy(config: Config, exits: AsyncExitStack) -> Store:
    """Start a server on a temporary copy of a stopped run's data, and connect to it."""
    archive = Archive(config.dir)
    if not (config.dir / "redis").is_dir() and not archive.end().position:
        raise InputError(f"there is no run in {config.dir} yet: start it with `rollstream run`")
    scratch = exits.enter_context(scratch_dir(config.dir))
    with suppress(FileNotFoundError):
        shutil.copytree(config.dir / "redis", scratch / "redis")
    supervisor = exits.enter_context(Supervisor(scratch))
    supervisor.add(Service("redis", server_command(scratch / "redis", scratch / "redis.sock"), os.environ))
    store = Store(f"unix://{scratch}/redis.sock", config.name, retry_timeout=300)
    exits.push_async_callback(store.close)
    await race(view(store, config), until_failure(supervisor))
    return store
