"""Detects a full disk or a full Redis, and records it so that the run stops taking on work."""

import shutil
from pathlib import Path

from redis.exceptions import ResponseError

from rollstream.errors import UnavailableError
from rollstream.store.client import RedisClient
from rollstream.store.keys import Key

# This much disk stays free for the work in flight, and for an embedded Redis, which exits if it cannot write.
_DISK_RESERVE = 256 << 20


def lack_of_disk(folder: Path) -> str | None:
    """Return a message if the folder's disk is nearly full, and None otherwise."""
    usage = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
    if usage.free >= (reserve := min(_DISK_RESERVE, usage.total // 10)):
        return None
    return f"the disk of {folder} is full (less than {reserve / 2**20:.3g} MiB free)"


async def lack_of_memory(client: RedisClient) -> str | None:
    """Return a message if Redis has reached its `maxmemory`, and None otherwise."""
    try:
        info = await client.call("INFO", "memory")
    except (UnavailableError, ResponseError):
        return None  # Some hosted servers forbid INFO. They still refuse new tasks when they are full.
    limit = info.get("maxmemory", 0)
    if not limit or info["used_memory"] - info.get("mem_not_counted_for_evict", 0) < limit:
        return None
    return f"Redis is out of memory (maxmemory is {limit / 2**20:.3g} MiB)"


async def record_full(client: RedisClient, disk: str | None, memory: str | None) -> bool:
    """Record the messages for a full disk and a full Redis, or clear them. Returns whether either has changed.

    While the disk is full, no task is accepted or admitted. While Redis is full, training tasks are admitted only up to
    the step that the trainer awaits.
    """
    known = await client.call("HMGET", client.key(Key.META), "full:disk", "full:memory")
    if changed := [message and message.decode() for message in known] != [disk, memory]:
        await client.run("capacity", {"disk": disk, "memory": memory})
    return changed
