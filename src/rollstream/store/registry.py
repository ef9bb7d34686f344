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
"""Seconds without a heartbeat after which a process is no longer listed."""


class Process(msgspec.Struct, omit_defaults=True):
    """One process's heartbeat, as `status` shows it. `seen` is its time, by Redis's clock."""

    role: str
    name: str
    host: str
    pid: int
    state: str = "up"
    detail: dict[str, Any] = {}
    seen: float = 0


class ReplicaRecord(msgspec.Struct):
    """The stored state of a replica, such as `runner-0`: its current incarnation, and how often it has crashed."""

    incarnation: int
    restarts: int = 0
    retired: bool = False
    started: bool = False
    """Whether the actor has finished loading, so that a leader which adopts it may expect its heartbeat."""


def this_process(role: str) -> Process:
    host, pid = socket.gethostname(), os.getpid()
    return Process(role, f"{role}@{host}:{pid}", host, pid)


class Registry:
    """Reads and writes a run's replica records and heartbeats."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client
        self.is_sending_heartbeats = False
        """Whether this process has begun to send heartbeats, which each service does once it is set up."""

    async def _put(self, hash_: Key, values: Mapping[str, object], delete: Sequence[str] = (), **more: object) -> None:
        args = {"hash": hash_, "set": list(values), "delete": delete} | more
        await self._client.run_as_leader("put", args, [msgspec.json.encode(value) for value in values.values()])

    async def _all(self, hash_: Key, type_: type[T]) -> dict[str, T]:
        found = await self._client.call("HGETALL", self._client.key(hash_))
        return {name.decode(): msgspec.json.decode(value, type=type_) for name, value in found.items()}

    async def _now(self) -> float:
        """Return the time by Redis's clock, since the hosts' clocks may differ by more than HEARTBEAT_TIMEOUT."""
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
        """Store a replica's record, or raise FencedError if `epoch` no longer leads.

        This write comes before an actor is killed or created, so that a deposed scheduler does neither.
        """
        await self._put(Key.ACTORS, {str(replica): record}, epoch=epoch)

    async def check_epoch(self, epoch: int) -> None:
        """Raise FencedError unless this epoch still leads."""
        await self._put(Key.ACTORS, {}, epoch=epoch)

    async def heartbeat(self, processes: Sequence[Process], gone: Sequence[str] = ()) -> None:
        """Record a heartbeat for each of `processes`, and remove the processes named in `gone`."""
        self.is_sending_heartbeats |= bool(processes)
        now = await self._now() if processes else 0
        for process in processes:
            process.seen = now
        await self._put(Key.PROCESSES, {process.name: process for process in processes}, gone)

    async def send_heartbeats(self, describe: Callable[[], Process]) -> None:
        while True:
            await self.heartbeat([describe()])
            await asyncio.sleep(HEARTBEAT_INTERVAL)

    async def processes(self) -> list[Process]:
        """List the live processes by name, and remove those whose heartbeat has timed out."""
        now = await self._now()
        found = await self._all(Key.PROCESSES, Process)
        silent = [name for name, process in found.items() if process.seen < now - HEARTBEAT_TIMEOUT]
        if silent:
            await self.heartbeat([], silent)
        return [process for name, process in sorted(found.items()) if name not in silent]

    async def forget_processes(self) -> None:
        await self._client.call("DEL", self._client.key(Key.PROCESSES))
