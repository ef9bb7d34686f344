"""Whether the run has room to go on: on its folder's disk, and in Redis."""

import shutil
from pathlib import Path

from redis.exceptions import ResponseError

from rollstream.errors import UnavailableError
from rollstream.store.client import RedisClient
from rollstream.store.keys import Key

# Left for the work in flight, and for an embedded Redis, which exits if it cannot write.
_RESERVE = 256 << 20


def lack_of_disk(folder: Path) -> str | None:
    usage = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
    if usage.free >= (reserve := min(_RESERVE, usage.total // 10)):
        return None
    return f"the disk of {folder} is full (less than {reserve / 2**20:.3g} MiB free)"


async def lack_of_memory(client: RedisClient) -> str | None:
    try:
        info = await client.call("INFO", "memory")
    except (UnavailableError, ResponseError):
        return None  # Some hosted servers forbid INFO. They still refuse new tasks when they are full.
    limit = info.get("maxmemory", 0)
    if not limit or info["used_memory"] - info.get("mem_not_counted_for_evict", 0) < limit:
        return None
    return f"Redis is out of memory (maxmemory is {limit / 2**20:.3g} MiB)"


async def declare(client: RedisClient, disk: str | None, memory: str | None) -> bool:
    """Without disk nothing is accepted or admitted; without memory, only what a trainer awaits. True if it is news."""
    known = await client.call("HMGET", client.key(Key.META), "full:disk", "full:memory")
    if news := [said and said.decode() for said in known] != [disk, memory]:
        await client.run("capacity", {"disk": disk, "memory": memory})
    return news
