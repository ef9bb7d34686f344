"""The record in Redis of the attempts and episodes whose clean-up hook has yet to run."""

from collections.abc import Mapping

from rollstream.cluster.ids import ActorId
from rollstream.store.client import RedisClient
from rollstream.store.keys import Key

EPISODE_PREFIX = "episode/"
"""What comes before an episode's id in the name of its clean-up. An attempt's clean-up is named by its id alone."""


class Cleanups:
    """The pending clean-ups, by name. Each has an owner: the runner that is to run its hook."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client

    async def add(self, name: str, owner: str) -> None:
        await self._client.run("tasks/cleanup", {"owner": owner, "attempts": [(name, "")]})

    async def adopt(self, owners: Mapping[str, str], owner: str) -> list[str]:
        """Give `owner` each clean-up that still has the owner listed for it in `owners`. Returns their names."""
        if not owners:
            return []
        adopted = await self._client.run("tasks/cleanup", {"owner": owner, "attempts": [*owners.items()]})
        return [name.decode() for name in adopted]

    async def remove(self, name: str) -> None:
        await self._client.call("HDEL", self._client.key(Key.CLEANUPS), name)

    async def episode_owners(self) -> set[ActorId]:
        """Return the runners that own the clean-up of an episode which has ended."""
        owners = await self.owners()
        return {runner_of(owner) for name, owner in owners.items() if name.startswith(EPISODE_PREFIX)}

    async def owners(self) -> dict[str, str]:
        found = await self._client.call("HGETALL", self._client.key(Key.CLEANUPS))
        return {name.decode(): owner.decode() for name, owner in found.items()}


def runner_of(owner: str) -> ActorId:
    return ActorId.parse(owner.partition("/")[0])
