"""Finds what is left in Redis of a run whose tasks have all been delivered, archived and acknowledged."""

from rollstream.store.client import RedisClient
from rollstream.store.keys import Key

# Redis deletes a hash or a sorted set with its last member, and keeps an empty stream.
_GONE = (Key.LIVE, Key.INFLIGHT, Key.PARTS, Key.UNSEALED, Key.OUTSIDE, Key.OUTSIDE_OFFERS, Key.OUTSIDE_CALLS)
_GONE_JOURNALS = (Key.EPISODES, Key.EPISODE_STEPS, Key.CLEANUPS)
_EMPTY = (Key.TASKS, Key.RETRIES, Key.RESULTS, Key.EXPERIENCES, Key.STEPS)
_ZERO = ("bytes", "work_bytes", "unowned_bytes", "episode_bytes", "unarchived_bytes")


async def leftovers(client: RedisClient) -> list[str]:
    """List the keys that still hold work or groups, and the counts of bytes that have not come back to 0."""
    names = sorted(key.removeprefix(client.key(Key.META).removesuffix(Key.META)) for key in await client.keys())
    found = [name for name in names if name in (*_GONE, *_GONE_JOURNALS) or Key.BLOB in name]
    found += [str(stream) for stream in _EMPTY if await client.call("XLEN", client.key(stream))]
    return found + [f"{name} = {count}" for name in _ZERO if (count := await client.counter(name))]
