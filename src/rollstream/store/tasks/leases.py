"""The scheduler's and the runners' side of the store: leadership, admission, leases and commits."""

from collections.abc import Mapping, Sequence

import msgspec

from rollstream.cluster.ids import ActorId
from rollstream.store.client import RedisClient
from rollstream.store.keys import Key
from rollstream.wire.failure import Failure
from rollstream.wire.leases import Change, Commit, Lease, LiveTask, Slice

_live = msgspec.msgpack.Decoder(LiveTask)
_changes = msgspec.msgpack.Decoder(list[Change])


class Admission(msgspec.Struct):
    seen: dict[str, int]
    """How far each lane has been admitted. Passed back, it makes the next admission safe to repeat."""
    behind: bool
    """The tasks were admitted earlier, unseen by the caller, and no new one was."""
    closed_batches: int
    slice_seconds: float
    slices: int
    """With `slice_seconds`, the training slices that have succeeded so far."""
    closes_next: str | None = None
    closes_in: float | None = None
    """The batch whose deadline or grace period ends first, and the seconds until it does."""
    tasks: list[tuple[int, LiveTask, bytes]] = []


class Leases:
    def __init__(self, client: RedisClient) -> None:
        self._client = client

    async def lead(self, name: str, ttl: float, events_read: bytes | None = None) -> int:
        """Take or renew the lock, dropping the events read so far. Returns the epoch, or 0 if another leads."""
        args = {"name": name, "ttl_ms": int(ttl * 1000), "events_read": events_read and events_read.decode()}
        return int(await self._client.run("tasks/lead", args))

    async def resign(self, name: str) -> None:
        await self._client.run("tasks/lead", {"name": name, "resign": True})

    async def latest_event(self) -> bytes:
        entries = await self._client.call("XREVRANGE", self._client.key(Key.EVENTS), "+", "-", "COUNT", 1)
        return bytes(entries[0][0]) if entries else b"0-0"

    async def events(self, after: bytes, wait: float) -> tuple[bytes, list[Change]]:
        """Wait for anything that the scheduler should act on. Returns the new cursor, and the news of tasks."""
        entries = await self._client.read(Key.EVENTS, after, count=1024, wait=wait)
        changes = [change for _, fields in entries for change in _changes.decode(fields[b"changes"])]
        return (entries[-1][0] if entries else after), changes

    async def admit(self, epoch: int, seen: Mapping[str, int], samples: int, slice_size: int) -> Admission:
        args = {"epoch": epoch, "seen": seen, "samples": samples, "slice_size": slice_size}
        found, packed = await self._client.run_as_leader("tasks/admit", args)
        admission = msgspec.msgpack.decode(packed, type=Admission)
        admission.tasks = [(seq, _live.decode(record), payload) for seq, record, payload in found]
        return admission

    async def grant(self, epoch: int, grants: Sequence[tuple[ActorId, Lease]]) -> list[bool]:
        """Record (runner, lease) pairs. One is refused where its task has ended meanwhile."""
        leases = [(lease.seq, lease.index, lease.token, lease.attempt, str(runner)) for runner, lease in grants]
        (granted,) = await self._client.run_as_leader("tasks/grant", {"epoch": epoch, "leases": leases})
        return [bool(flag) for flag in granted]

    async def revoke(self, epoch: int, slices: Sequence[tuple[int, int, Slice]]) -> None:
        """Take back the leases of (seq, index, slice), keeping each slice's record of crashes."""
        leases = [
            {"seq": seq, "index": index, "token": state.token}
            | {"crashes": state.crashes, "company": state.company, "solo_crashes": state.solo_crashes}
            for seq, index, state in slices
        ]
        await self._client.run_as_leader("tasks/revoke", {"epoch": epoch, "leases": leases})

    async def dead_letter(self, epoch: int, deaths: Sequence[tuple[int, Failure]]) -> None:
        records = [{"seq": seq, "reason": why.message, "traceback": why.traceback} for seq, why in deaths]
        await self._client.run_as_leader("tasks/dead_letter", {"epoch": epoch, "deaths": records})

    async def close_if_due(self, epoch: int, batch_id: str) -> None:
        await self._client.run_as_leader("tasks/close", {"epoch": epoch, "batch": batch_id})

    async def commit(self, commits: Sequence[tuple[Commit, bytes]], progress: Sequence[Change] = ()) -> list[bool]:
        """End attempts, each with its finished samples. One is refused unless it holds the current lease."""
        args = {"commits": [commit for commit, _ in commits], "progress": progress}
        return [
            bool(flag) for flag in await self._client.run("tasks/commit", args, [payload for _, payload in commits])
        ]
