"""The registry of a run: the actors that should exist, and the processes that have sent a heartbeat."""

import asyncio
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from rollstream.cluster.ids import ActorId, ReplicaId
from rollstream.store.client import RedisClient
from rollstream.store.keys import Key

T = TypeVar("T")

HEARTBEAT_INTERVAL = 1.0
HEARTBEAT_TIMEOUT = 10.0
"""Seconds without a beat after which a process is not listed."""


class Process(msgspec.Struct, omit_defaults=True):
    role: str
    name: str
    host: str
    pid: int
    state: str = "up"
    detail: dict[str, Any] = {}
    seen: float = 0


class ReplicaRecord(msgspec.Struct):
    """A place in the fleet, such as `runner-0`, and the incarnation that fills it."""

    incarnation: int
    restarts: int = 0
    retired: bool = False
    started: bool = False
    """It has finished loading, so whoever adopts it may expect its heartbeat."""


def this_process(role: str) -> Process:
    host, pid = socket.gethostname(), os.getpid()
    return Process(role, f"{role}@{host}:{pid}", host, pid)


class Registry:
    def __init__(self, client: RedisClient) -> None:
        self._client = client

    async def _put(self, hash_: Key, values: Mapping[str, object], delete: Sequence[str] = (), **more: object) -> None:
        args = {"hash": hash_, "set": list(values), "delete": delete} | more
        await self._client.run_as_leader("put", args, [msgspec.json.encode(value) for value in values.values()])

    async def _all(self, hash_: Key, type_: type[T]) -> dict[str, T]:
        found = await self._client.call("HGETALL", self._client.key(hash_))
        return {name.decode(): msgspec.json.decode(value, type=type_) for name, value in found.items()}

    async def _now(self) -> float:
        """By Redis's clock, since those of the hosts may differ by more than SILENCE."""
        seconds, microseconds = await self._client.call("TIME")
        return float(seconds + microseconds / 1e6)

    async def replicas(self) -> dict[ReplicaId, ReplicaRecord]:
        return {ReplicaId.parse(name): record for name, record in (await self._all(Key.ACTORS, ReplicaRecord)).items()}

    async def current_actors(self) -> set[ActorId]:
        """Return the actors that should be alive: the latest incarnation of each replica that is not retired."""
        return {
            ActorId(replica, record.incarnation)
            for replica, record in (await self.replicas()).items()
            if not record.retired
        }

    async def set_replica(self, epoch: int, replica: ReplicaId, record: ReplicaRecord) -> None:
        """The write that comes before an actor is killed or made, so that a deposed scheduler does neither."""
        await self._put(Key.ACTORS, {str(replica): record}, epoch=epoch)

    async def confirm(self, epoch: int) -> None:
        """Raise unless this epoch still leads."""
        await self._put(Key.ACTORS, {}, epoch=epoch)

    async def heartbeat(self, processes: Sequence[Process], gone: Sequence[str] = ()) -> None:
        now = await self._now() if processes else 0
        for process in processes:
            process.seen = now
        await self._put(Key.PROCESSES, {process.name: process for process in processes}, gone)

    async def send_heartbeats(self, describe: Callable[[], Process]) -> None:
        while True:
            await self.heartbeat([describe()])
            await asyncio.sleep(HEARTBEAT_INTERVAL)

    async def processes(self) -> list[Process]:
        now = await self._now()
        found = await self._all(Key.PROCESSES, Process)
        silent = [name for name, process in found.items() if process.seen < now - HEARTBEAT_TIMEOUT]
        if silent:
            await self.heartbeat([], silent)
        return [process for name, process in sorted(found.items()) if name not in silent]

    async def forget_processes(self) -> None:
        await self._client.call("DEL", self._client.key(Key.PROCESSES))
