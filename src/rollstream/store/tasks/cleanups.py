"""The record in Redis of the attempts whose clean-up hook has yet to run."""

from collections.abc import Mapping

from rollstream.store.client import RedisClient
from rollstream.store.keys import Key


class Cleanups:
    """The pending clean-ups, by attempt id. Each has an owner: the runner that is to run its hook."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client

    async def add(self, attempt_id: str, owner: str) -> None:
        await self._client.run("tasks/cleanup", {"owner": owner, "attempts": [(attempt_id, "")]})

    async def adopt(self, owners: Mapping[str, str], owner: str) -> list[str]:
        """Give `owner` each attempt that still has the owner listed for it in `owners`. Returns their ids."""
        if not owners:
            return []
        adopted = await self._client.run("tasks/cleanup", {"owner": owner, "attempts": [*owners.items()]})
        return [name.decode() for name in adopted]

    async def remove(self, attempt_id: str) -> None:
        await self._client.call("HDEL", self._client.key(Key.CLEANUPS), attempt_id)

    async def owners(self) -> dict[str, str]:
        found = await self._client.call("HGETALL", self._client.key(Key.CLEANUPS))
        return {attempt_id.decode(): owner.decode() for attempt_id, owner in found.items()}
