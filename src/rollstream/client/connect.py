"""Connects to a run that someone else has started."""

import asyncio
import os
import time
from collections.abc import Iterable
from pathlib import Path

from rollstream.client.opening import Opening, blocking
from rollstream.client.run import AsyncRun, Run
from rollstream.cluster.address import not_up, resolve
from rollstream.config import Config, ConfigSource, load_config
from rollstream.config.root import check_name
from rollstream.errors import InputError
from rollstream.store import Store
from rollstream.store.recovery.resume import resume
from rollstream.util.aio import race

RETRY_TIMEOUT = 120.0
"""Seconds of Redis outage that a connected client sits through."""


def connect_async(
    target: ConfigSource,
    *,
    name: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    overrides: Iterable[str] = (),
    timeout: float = 10,
) -> Opening:
    """Connect by config, or by Redis URL and `name`, waiting up to `timeout` seconds for the run to be there.

    With a URL, `dir` is the run's folder, which is needed only to read what has left Redis.
    """

    async def open_() -> AsyncRun:
        if not (isinstance(target, str) and "://" in target):
            config, store = await _locate(load_config(target, overrides), timeout)
            return AsyncRun(store, config.dir, config)
        try:
            run_name = check_name(name or "")
        except ValueError as error:
            raise InputError(f"connecting by URL needs the run's name: {error}") from None
        return AsyncRun(await open_store(target, run_name, timeout), None if dir is None else Path(dir))

    return Opening(open_)


def connect(
    target: ConfigSource,
    *,
    name: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    overrides: Iterable[str] = (),
    timeout: float = 10,
) -> Run:
    """The blocking form of `connect_async`."""
    return blocking(connect_async(target, name=name, dir=dir, overrides=overrides, timeout=timeout))


async def _locate(config: Config, timeout: float) -> tuple[Config, Store]:
    """The address may not be there yet, or be that of a stack which has died and is starting elsewhere."""
    deadline = time.monotonic() + timeout

    async def moved(tried: str) -> None:
        while resolve(config).redis == tried:
            await asyncio.sleep(0.1)

    while True:
        resolved, left = resolve(config), deadline - time.monotonic()
        if resolved.redis != "embedded":
            if store := await race(open_store(resolved.redis, config.name, max(0, left)), moved(resolved.redis)):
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
    """Open the run's store: with the config, create or resume it, and otherwise wait for whoever does."""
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
