"""The attempts whose clean-up hook has yet to run, each with the runner that is to run it."""

from collections.abc import Mapping

from rollstream.store.client import Link


class Cleanups:
    def __init__(self, link: Link) -> None:
        self._link = link

    async def add(self, attempt_id: str, owner: str) -> None:
        await self._link.run("tasks/cleanup", {"owner": owner, "attempts": [(attempt_id, "")]})

    async def adopt(self, owners: Mapping[str, str], owner: str) -> list[str]:
        """Take over those attempts that are still with these owners. Returns them."""
        if not owners:
            return []
        return [
            name.decode()
            for name in await self._link.run("tasks/cleanup", {"owner": owner, "attempts": [*owners.items()]})
        ]

    async def remove(self, attempt_id: str) -> None:
        await self._link.call("HDEL", self._link.key("cleanups"), attempt_id)

    async def owners(self) -> dict[str, str]:
        found = await self._link.call("HGETALL", self._link.key("cleanups"))
        return {attempt_id.decode(): owner.decode() for attempt_id, owner in found.items()}
