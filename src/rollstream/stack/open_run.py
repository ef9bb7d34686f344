"""Opens a run's store for a command, whether the run is up or stopped."""

import asyncio
import logging
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

from rollstream.client.connect import open_store
from rollstream.cluster.address import not_up, read_address, resolve
from rollstream.cluster.identity import is_torn
from rollstream.config import Config
from rollstream.errors import DamagedError, InputError, UnavailableError
from rollstream.stack.folder import in_use
from rollstream.stack.stack import open_stack
from rollstream.stack.supervision.runtime import scratch_dir
from rollstream.stack.supervision.supervisor import Supervisor
from rollstream.stack.verify.aside import Aside
from rollstream.stack.verify.server import start_server
from rollstream.store import Store
from rollstream.store.log.archive import Archive
from rollstream.store.log.history import History
from rollstream.store.recovery.resume import check_folder, check_not_moving, require_run, view
from rollstream.util.logs import printable

log = logging.getLogger(__name__)

_RETRY_TIMEOUT = 5.0


@dataclass(frozen=True)
class OpenRun:
    """A run that a command has opened."""

    store: Store
    history: History
    stopped: bool
    """Whether the run is stopped, so that its embedded server was started only for this command."""
    redis_damage: Sequence[str] = ()
    """What was wrong with that server's files, of which it has loaded the rest."""


@asynccontextmanager
async def open_run(config: Config, *, write: bool = False) -> AsyncIterator[OpenRun]:
    """Open a run. A stopped run's embedded server is started temporarily, on a copy of its data unless `write`."""
    check_not_moving(config)
    async with AsyncExitStack() as exits:
        stopped = config.redis == "embedded" and not in_use(config.dir)
        redis_damage: list[str] = []
        if stopped and write:
            store = (await exits.enter_async_context(open_stack(config))).store
        elif stopped:
            store, redis_damage = await _open_copy(config, exits)
        else:
            store = await _open_live(config, write)
            exits.push_async_callback(store.close)
            await check_folder(store, config)
        yield OpenRun(store, History(store.log, config.dir), stopped, redis_damage)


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


async def _open_copy(config: Config, exits: AsyncExitStack) -> tuple[Store, list[str]]:
    """Start a server on a temporary copy of a stopped run's data. Returns its store, and the damage to that data.

    A damaged run opens as far as it can. Its status is then `failed`, with the damage and the remedy.
    """
    require_run(config)
    scratch = exits.enter_context(scratch_dir(config.dir))
    with suppress(FileNotFoundError):
        shutil.copytree(config.dir / "redis", scratch / "redis")
    data, socket = scratch / "redis", scratch / "redis.sock"
    store, found = await start_server(config.name, data, socket, lambda: Supervisor(scratch), Aside(scratch), exits)
    in_redis = str(DamagedError(f"in {config.dir}, {found[0]}")) if found else None
    if found and not Archive(config.dir).starts() and not await store.client.counter("format"):
        await store.open(config)  # Nothing is left of the run, which is as if it were new.
    damage = await view(store, config) or in_redis
    if damage and is_torn(config.dir):
        log.warning("%s was copied while its run was up, so only its archive is shown until it is resumed", config.dir)
        await store.client.call("FLUSHALL")
        await store.open(config)
        await view(store, config)
    elif damage:
        log.warning("%s", printable(damage))
        await store.control.fatal_error.set(damage)
    return store, found
