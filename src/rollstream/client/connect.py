"""Connects to a run that someone else has started."""

import asyncio
import os
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack
from pathlib import Path

from rollstream.client.gpu_sharing import SharedGpuWarning, await_colocated_engines
from rollstream.client.opening import Opening, open_blocking
from rollstream.client.run import AsyncRun, Run
from rollstream.cluster.address import not_up, resolve
from rollstream.config import Config, ConfigSource, load_config
from rollstream.config.root import check_name
from rollstream.errors import InputError
from rollstream.store import Store
from rollstream.store.recovery.resume import check_folder, resume
from rollstream.util.aio import race

RETRY_TIMEOUT = 120.0
"""The seconds for which a connected client retries while Redis is unreachable."""


def connect_async(
    target: ConfigSource,
    *,
    name: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    overrides: Iterable[str] = (),
    timeout: float = 10,
) -> Opening:
    """The asyncio twin of `connect`. It returns an `Opening`: await that, or use it in `async with`."""

    async def open_() -> AsyncRun:
        if not (isinstance(target, str) and "://" in target):
            config, store = await _open_by_config(load_config(target, overrides), timeout)
            return await _handed_over(AsyncRun(store, config.dir, config), store, timeout)
        try:
            run_name = check_name(name or "")
        except ValueError as error:
            raise InputError(f"connecting by URL needs the run's name: {error}") from None
        store = await open_store(target, run_name, timeout)
        return await _handed_over(AsyncRun(store, None if dir is None else Path(dir)), store, timeout)

    return Opening(open_)


def connect(
    target: ConfigSource,
    *,
    name: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    overrides: Iterable[str] = (),
    timeout: float = 10,
) -> Run:
    """Connect to a run that is up, such as one that `rollstream up` started. Closing the connection leaves it running.

    With `engine.colocate`, it returns only once the engines have started, however long they take. Load the trainer's
    model after that.

    Args:
        target: The run's config, as `start` takes it, or the URL of its Redis.
        name: The run's name. It is required with a URL, and unused with a config.
        dir: The run's folder, for use with a URL. It is needed to read what has left Redis for the archive, and to
            publish weights by the `folder` transport.
        overrides: Changes to the config, each `key=value` as on the command line. They are unused with a URL.
        timeout: The most seconds to wait for the run to come up.

    Raises:
        InputError: The config or the name is invalid, or Redis has no run of that name.
        UnavailableError: The run is not up, or its Redis cannot be reached.
        RollstreamError: The run is colocated, and stopped with an error while its engines were starting.
    """
    return open_blocking(connect_async(target, name=name, dir=dir, overrides=overrides, timeout=timeout))


async def _handed_over(run: AsyncRun, store: Store, timeout: float) -> AsyncRun:
    """Return the run once its caller may load a model on a GPU, or close it if that wait fails."""
    try:
        await await_colocated_engines(store, timeout)
        await SharedGpuWarning(store).check_default()
    except BaseException:
        await run.close()
        raise
    return run


async def _open_by_config(config: Config, timeout: float) -> tuple[Config, Store]:
    """Open the store of the config's run, and return it with the config that has the run's addresses.

    The address file may not exist yet, or may be that of a dead stack which is restarting at another address.
    """
    deadline = time.monotonic() + timeout

    async def address_changed(tried: str) -> None:
        while resolve(config).redis == tried:
            await asyncio.sleep(0.1)

    while True:
        resolved, left = resolve(config), deadline - time.monotonic()
        if resolved.redis != "embedded":
            if store := await race(
                open_store(resolved.redis, config.name, max(0, left)), address_changed(resolved.redis)
            ):
                async with AsyncExitStack() as exits:
                    exits.push_async_callback(store.close)
                    await check_folder(store, config)
                    exits.pop_all()
                return resolved, store
        elif left < 0:
            raise not_up(config)
        else:
            await asyncio.sleep(0.1)


async def open_store(
    url: str,
    name: str,
    timeout: float,
    config: Config | None = None,
    *,
    wait_for_run: bool = True,
    owns_folder: bool = False,
) -> Store:
    """Open a run's store. With a config, create or resume the run; without one, wait for another process to do so."""
    store, deadline = Store(url, name, retry_timeout=timeout), time.monotonic() + timeout
    try:
        while not store.id:
            try:
                await (resume(store, config, owns_folder=owns_folder) if config else store.open())
            except InputError:
                if config or not wait_for_run or time.monotonic() > deadline:
                    raise
                await asyncio.sleep(0.1)
    except BaseException:
        await store.close()
        raise
    store.client.retry_timeout = RETRY_TIMEOUT
    return store
