"""Checks a Redis server that the user set up for settings that could lose a run's data."""

from typing import Any

from redis.exceptions import ResponseError

from rollstream.errors import InputError, UnavailableError
from rollstream.store.client import RedisClient


async def hazards(client: RedisClient) -> list[str]:
    """Return a warning for each way in which this server could lose data. Raises if it cannot serve a run at all."""
    await client.call("PING")
    if not (info := await _try(client, "INFO")):
        return ["Redis does not let us run INFO, so check yourself that it has appendonly yes and evicts nothing"]
    if (major := int(str(info.get("redis_version", "7")).partition(".")[0])) < 7:
        raise InputError(f"rollstream needs Redis 7 or later, and this is {info['redis_version']}")
    found = []
    if info.get("maxmemory") and (policy := info.get("maxmemory_policy", "noeviction")) != "noeviction":
        found.append(f"Redis evicts keys when it is full (maxmemory-policy {policy}): set noeviction")
    if not info.get("aof_enabled"):
        found.append("Redis keeps no append-only file, so a restart loses what is not archived: set appendonly yes")
    elif (sync := (await _try(client, "CONFIG GET", "appendfsync") or {}).get("appendfsync", "always")) != "always":
        found.append(f"Redis has appendfsync {sync}, so its crash can lose the last seconds of writes: set always")
    if major == 7 and "valkey_version" not in info and await _may_skip_writes(client):
        found.append(
            "Redis 7 may replay its append-only file as the user `default`, and drop what that user may not write. "
            "Where it is disabled, make sure that it keeps its rights: user default off ~* &* +@all"
        )
    return found


async def _may_skip_writes(client: RedisClient) -> bool:
    """Return whether the user `default` lacks the rights that Redis 7 needs to replay its append-only file.

    On 7.0.15, a bare `user default off` loses every script's writes at a restart. Valkey is not affected.
    """
    if await _try(client, "ACL WHOAMI") in ("default", b"default"):
        return False
    default = await _try(client, "ACL GETUSER", "default") or {}
    return "+@all" not in default.get("categories", ()) or "~*" not in default.get("keys", ())


async def _try(client: RedisClient, *command: str) -> Any:
    """Send a command, and return None if it is forbidden, as these often are by hosted servers and ACLs."""
    try:
        return await client.call(*command)
    except (UnavailableError, ResponseError):
        return None
