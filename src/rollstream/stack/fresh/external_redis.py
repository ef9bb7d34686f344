"""Takes a stopped run's keys out of an external Redis, into the files of an embedded one.

The keys are copied by their commands, since one server cannot always restore what another has dumped.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import psutil

from rollstream.config import Config
from rollstream.errors import InputError
from rollstream.stack.supervision.supervisor import Supervisor
from rollstream.stack.verify.aside import Aside
from rollstream.stack.verify.server import start_server
from rollstream.store import Store
from rollstream.store.client import RedisClient
from rollstream.store.keys import Key, scoring_queue
from rollstream.store.recovery.checkpoints import Checkpoint
from rollstream.store.recovery.resume import check_folder
from rollstream.util import formats
from rollstream.util.files import sync

_PAGE = 32
"""The entries that one command reads. Each may have megabytes."""

Command = tuple[Any, ...]


async def stopped_run(store: Store, config: Config, saved: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the `config` checkpoint of the old run's keys, which may be empty, or None if Redis has none of them.

    `saved` is the folder's. Raises InputError if the run is up, or if the new run's name belongs to another run.
    """
    if store.name != config.name and await _has_begun(config):
        raise _name_is_taken(config)
    if not (found := await store.current_id()):
        return None
    formats.REDIS_KEYS.check(await store.client.counter("format"), f"run {store.name!r}")
    in_redis = await Checkpoint(store.client, None, "config").read_hash() or {}
    is_ours = found == saved["run_id"] if "run_id" in saved else in_redis.get("dir") == str(config.dir)
    if not is_ours and store.name != config.name:
        return None
    if not is_ours and await store.client.counter("position"):
        raise _name_is_taken(config, in_redis.get("dir"))
    await check_folder(store, config)
    await _refuse_if_up(store)
    # A run with no history, which a service has made where it could not see the folder, does for a new one.
    return in_redis if is_ours else None


async def _has_begun(config: Config) -> bool:
    client = RedisClient(config.redis, config.name, 5)
    try:
        return bool(await client.counter("position"))
    finally:
        await client.close()


def _name_is_taken(config: Config, folder: str | None = None) -> InputError:
    return InputError(
        f"this Redis has another run named {config.name!r}{f', whose folder was {folder}' if folder else ''}, and a "
        f"fresh start sets aside only the run of {config.dir}: choose another `name`"
    )


async def _refuse_if_up(store: Store) -> None:
    """Raise InputError if a service still sends heartbeats. A killed one on another host is listed for some seconds."""
    first_seen: dict[str, float] = {}
    while services := [
        process
        for process in await store.registry.processes()
        if process.role not in ("runner", "engine")
        and (process.host != socket.gethostname() or psutil.pid_exists(process.pid))
    ]:
        if alive := [p.name for p in services if first_seen.setdefault(p.name, p.seen) != p.seen]:
            raise InputError(f"run {store.name!r} is up ({', '.join(alive)}): stop it before a fresh start")
        await asyncio.sleep(0.1)


async def copy_keys(store: Store, folder: Path, runtime: Path) -> None:
    """Write the run's keys to `redis` in `folder`. Raises InputError if the run changes meanwhile."""
    source, data = store.client, folder / "redis"
    counters = await source.call("HGETALL", source.key(Key.META))
    async with AsyncExitStack() as exits:
        supervisor = partial(Supervisor, runtime)
        copy, _ = await start_server(store.name, data, runtime / "copy.sock", supervisor, Aside(folder), exits)
        await copy.client.call("CONFIG", "SET", "appendfsync", "no")  # The files are synced once, below.
        for key in set(await source.keys()):
            # A key that expires is a lock or a notice of a live process.
            if await source.call("TTL", key) == -1 and key != source.key(Key.PROCESSES):
                async for command in _commands(source, key):
                    await copy.client.call(*command)
    for path in (*data.rglob("*"), data):
        sync(path)
    if await source.call("HGETALL", source.key(Key.META)) != counters:
        raise InputError(f"a producer or a trainer still writes to run {store.name!r}: stop it before a fresh start")


async def _commands(source: RedisClient, key: str) -> AsyncIterator[Command]:
    """Yield the commands that make a key again."""
    match kind := await source.call("TYPE", key):
        case b"string":
            yield "SET", key, await source.call("GET", key)
        case b"list":
            yield "RPUSH", key, *await source.call("LRANGE", key, 0, -1)
        case b"hash":
            cursor = None
            while cursor != 0:
                cursor, fields = await source.call("HSCAN", key, cursor or 0, "COUNT", _PAGE)
                if fields:
                    yield "HSET", key, *chain.from_iterable(fields.items())
        case b"zset":
            for start in range(0, await source.call("ZCARD", key), _PAGE):
                flat = await source.call("ZRANGE", key, start, start + _PAGE - 1, "WITHSCORES")
                yield "ZADD", key, *chain.from_iterable(zip(flat[1::2], flat[::2], strict=True))
        case b"stream":
            async for command in _stream_commands(source, key):
                yield command
        case _:
            raise InputError(f"the key {key} is a {kind.decode()}, which no run has: rename or delete it")


async def _stream_commands(source: RedisClient, key: str) -> AsyncIterator[Command]:
    # This makes the stream even if it has no entries. A result stays in its stream until it is settled, so the pipeline
    # may read all of them again.
    yield "XGROUP", "CREATE", key, "pipeline", "0", "MKSTREAM"
    if key != source.key(Key.RESULTS):
        yield "XGROUP", "DESTROY", key, "pipeline"
    start = b"-"
    while entries := await source.call("XRANGE", key, start, "+", "COUNT", _PAGE):
        for entry_id, fields in entries:
            yield "XADD", key, entry_id, *chain.from_iterable(fields.items())
        start = b"(" + entries[-1][0]
    yield "XSETID", key, (await source.call("XINFO STREAM", key))["last-generated-id"]


async def delete_keys(store: Store) -> None:
    """Delete all of the run's keys at once, after its queued scoring jobs, which a pipeline would send again."""
    client = store.client
    queue = f"rq:queue:{scoring_queue(store.name)}"
    while job := await client.call("LPOP", queue):
        await client.call("DEL", b"rq:job:" + job)
    if keys := await client.keys():
        await client.call("UNLINK", *keys)
