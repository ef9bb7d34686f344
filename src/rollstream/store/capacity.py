"""Measures the run's use of the disk and of Redis, and records it so that a full run stops taking on work."""

import shutil
from contextlib import suppress
from pathlib import Path

from redis.exceptions import ResponseError

from rollstream.config import Config
from rollstream.errors import UnavailableError
from rollstream.store.client import RedisClient
from rollstream.store.keys import Key, scoring_queue

# This much disk stays free for the work in flight, and for an embedded Redis, which exits if it cannot write.
_DISK_RESERVE = 256 << 20
_COUNTED_BY_SCRIPTS = {Key.EPISODES, Key.PARTS, Key.RESULTS, Key.DEAD_SAMPLES, Key.EXPERIENCES, Key.ASIDES, Key.BLOB}
_SAMPLES = 64
"""How many of a key's entries, or of the scoring jobs, are measured to estimate the size of all."""


def lack_of_disk(folder: Path) -> str | None:
    """Return a message if the folder's disk is nearly full, and None otherwise."""
    usage = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists()))
    if usage.free >= (reserve := min(_DISK_RESERVE, usage.total // 10)):
        return None
    return f"the disk of {folder} is full (less than {reserve / 2**20:.3g} MiB free)"


async def lack_of_memory(client: RedisClient) -> str | None:
    """Return a message if Redis has reached its `maxmemory` or has no room for a batch, and None otherwise."""
    try:
        info = await client.call("INFO", "memory")
    except (UnavailableError, ResponseError):
        return None  # Some hosted servers forbid INFO. They still refuse new tasks when they are full.
    limit = info.get("maxmemory", 0)
    used = info["used_memory"] - info.get("mem_not_counted_for_evict", 0)
    # A batch counts toward the limit while Redis reads it, so Redis may refuse it for ever and never look full.
    if not limit or (used < limit and not await client.call("EXISTS", client.key(Key.REFUSED))):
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


async def measure_other_bytes(client: RedisClient, config: Config) -> None:
    """Estimate and record the size of all that the run has in Redis but what the scripts count exactly."""
    # Some hosted servers forbid MEMORY USAGE. There only the groups count.
    with suppress(UnavailableError, ResponseError):
        queue = f"rq:queue:{scoring_queue(client.name)}"
        queued = await client.call("LLEN", queue) if config.needs_scorers else 0
        jobs = [b"rq:job:" + job for job in await client.call("LRANGE", queue, 0, _SAMPLES - 1)] if queued else []
        keys = [client.key(key) for key in Key if key not in _COUNTED_BY_SCRIPTS]
        args = {"samples": _SAMPLES, "queued_jobs": queued, "jobs": len(jobs), "keys": len(keys)}
        args["precision"] = config.pipeline.max_bytes // 1024
        await client.run("measure", args, more_keys=[*map(bytes.decode, jobs), *keys])
