"""Values that a run's processes share: `Control` steers them, and `StatusNotes` are only for people to read."""

from typing import Generic, TypeVar

import msgspec

from rollstream.store.client import RedisClient
from rollstream.store.keys import Key

T = TypeVar("T")


class SharedValue(Generic[T]):
    """A typed value that every process of a run can read and set. None means that it is not set."""

    def __init__(self, client: RedisClient, field: str, type_: type[T], *, wake: bool = False) -> None:
        """With `wake`, a change wakes the scheduler."""
        self._client, self._field, self._type, self._wake = client, field, type_, wake

    async def get(self) -> T | None:
        value = await self._client.call("HGET", self._client.key(Key.NOTES), self._field)
        return None if value is None else msgspec.json.decode(value, type=self._type)

    async def set(self, value: T | None) -> None:
        fields = {"set": [], "delete": [self._field]} if value is None else {"set": [self._field], "delete": []}
        await self._client.run("put", {"hash": Key.NOTES, "wake": self._wake} | fields, [msgspec.json.encode(value)])


class Control:
    """The values that decide what a run's processes do."""

    def __init__(self, client: RedisClient) -> None:
        self.runner_count = SharedValue(client, "runners", int, wake=True)
        """How many runners the scheduler keeps, in place of `runners.count`. At 0 it drains them all."""
        self.evaluated_version = SharedValue(client, "evaluated", int)
        """The eval barrier: the latest version of the weights whose eval tasks the feeder has all submitted."""
        self.fatal_error = SharedValue(client, "fatal", str)
        """The error that has stopped the run. Every client that waits raises it."""


class StatusNotes:
    """Free text that `status` quotes. No process acts on it."""

    def __init__(self, client: RedisClient) -> None:
        self.placement = SharedValue(client, "placement", str)
        """Why a runner or an engine has no node yet."""
        self.feeder = SharedValue(client, "feeder", str)
        """What the feeder is busy with or waiting for."""
        self.feeding = SharedValue(client, "feeding", bool)
        """Whether a feeder has started and not yet finished, so that one should be alive."""
