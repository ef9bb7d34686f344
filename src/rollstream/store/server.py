"""What a Redis that someone else set up would do to a run."""

from typing import Any

from redis.exceptions import ResponseError

from rollstream.errors import InputError, UnavailableError
from rollstream.store.link import Link


async def hazards(link: Link) -> list[str]:
    """The ways in which this server could lose data. Raises if it cannot serve a run at all."""
    await link.call("PING")
    if not (info := await _ask(link, "INFO")):
        return ["Redis does not let us run INFO, so check yourself that it has appendonly yes and evicts nothing"]
    if int(str(info.get("redis_version", "7")).partition(".")[0]) < 7:
        raise InputError(f"rollstream needs Redis 7 or later, and this is {info['redis_version']}")
    found = []
    if info.get("maxmemory") and (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        found.append(f"Redis evicts keys when it is full (maxmemory-policy {policy}): set noeviction")
    if not info.get("aof_enabled"):
        found.append("Redis keeps no append-only file, so a restart loses what is not archived: set appendonly yes")
    elif (sync := (await _ask(link, "CONFIG GET", "appendfsync")).get("appendfsync", "always")) != "always":
        found.append(f"Redis has appendfsync {sync}, so its crash can lose the last seconds of writes: set always")
    return found


async def _ask(link: Link, *command: str) -> dict[str, Any]:
    """Hosted servers and ACLs often forbid these commands."""
    try:
        return dict(await link.call(*command))
    except (UnavailableError, ResponseError):
        return {}
