"""The scheduler's and the runners' side of the store: leadership, admission, leases and commits.

A slice is the samples of a task that go to one runner together, and a lease is one attempt at a slice. Two fences keep
a process that was given up for dead from doing harm:

- Every write of a scheduler carries its epoch, and raises FencedError once another scheduler has taken the lock.
- Every commit of a runner carries its lease's token, and is accepted only while that is the slice's current token.
  Accepting it clears the token, so a sample has one result however often it is attempted or its commit is sent.
"""

from collections.abc import Collection, Mapping, Sequence

import msgspec

from rollstream.cluster.ids import ActorId
from rollstream.errors import RefusedError
from rollstream.store.blobs.blobs import Blobs
from rollstream.store.blobs.reference import INLINE_BYTES, SCRIPT_BYTES
from rollstream.store.client import RedisClient
from rollstream.store.episodes.agent_sessions import NAMED_GROUP_PREFIX
from rollstream.store.keys import Key
from rollstream.store.tasks.ledger import Breaker
from rollstream.wire.codec import Payload
from rollstream.wire.failure import Failure
from rollstream.wire.leases import Change, Commit, Lease, LiveTask, Pool, Slice
from rollstream.wire.limits import group_too_large

_live = msgspec.msgpack.Decoder(LiveTask)
_changes = msgspec.msgpack.Decoder(list[Change])


class Admission(msgspec.Struct):
    """The reply to `Leases.admit`: the admitted tasks, and the other state that the scheduler needs on each pass."""

    seen: dict[str, int]
    """The last `seq` admitted from each lane. Passing it back makes the next admission safe to repeat."""
    behind: bool
    """Whether the caller had missed earlier admissions. If so, `tasks` has those, and nothing new was admitted."""
    closed_batches: int
    slice_seconds: float
    """The total time of the training slices that have succeeded so far."""
    slices: int
    """The number of those slices."""
    closes_next: str | None = None
    """The batch whose deadline or grace period ends first."""
    closes_in: float | None = None
    """The seconds until that batch is due to close."""
    breaker: Breaker | None = None
    runners: int | None = None
    """The value of `Control.runner_count`."""
    tasks: list[tuple[int, LiveTask, bytes]] = []
    """Each task's `seq`, record and encoded `Task`."""


class Leases:
    """A run's leader lock, scheduler events and leases."""

    def __init__(self, client: RedisClient) -> None:
        self._client, self._blobs = client, Blobs(client)

    async def lead(self, name: str, ttl: float, events_read: bytes | None = None) -> int:
        """Take or renew the leader lock, and trim the events already read. Returns the epoch, or 0 if another leads."""
        args = {"name": name, "ttl_ms": int(ttl * 1000), "events_read": events_read and events_read.decode()}
        return int(await self._client.run("tasks/lead", args))

    async def resign(self, name: str) -> None:
        """Release the leader lock, if `name` holds it."""
        await self._client.run("tasks/lead", {"name": name, "resign": True})

    async def latest_event(self) -> bytes:
        """Return the cursor from which `events` gives only events that are yet to come."""
        entries = await self._client.call("XREVRANGE", self._client.key(Key.EVENTS), "+", "-", "COUNT", 1)
        return bytes(entries[0][0]) if entries else b"0-0"

    async def events(self, after: bytes, wait: float) -> tuple[bytes, list[Change]]:
        """Wait for anything that the scheduler should act on. Returns the new cursor, and the changes to tasks."""
        entries = await self._client.read(Key.EVENTS, after, count=1024, wait=wait)
        changes = [change for _, fields in entries for change in _changes.decode(fields[b"changes"])]
        return (entries[-1][0] if entries else after), changes

    async def admit(
        self,
        epoch: int,
        seen: Mapping[str, int],
        samples: int,
        slice_size: int,
        agent_samples: Mapping[Pool, int] = {},
        outside: Collection[str] = (),
    ) -> Admission:
        """Admit queued tasks until they have `samples` samples, as far as pacing allows (`lua/lib/pacing.lua`).

        `outside` has the config's names for that workflow, and "" if it is the default. Its tasks count against
        `agent_samples` instead (`lua/lib/pools.lua`).
        """
        args = {"epoch": epoch, "seen": seen, "samples": samples, "slice_size": slice_size, "bytes": SCRIPT_BYTES}
        args |= {"agent_samples": agent_samples, "outside": dict.fromkeys(outside, True)}
        args |= {"named_prefix": NAMED_GROUP_PREFIX}
        found, packed = await self._client.run_as_leader("tasks/admit", args)
        admission = msgspec.msgpack.decode(packed, type=Admission)
        admission.tasks = [(seq, _live.decode(record), payload) for seq, record, payload in found]
        return admission

    async def grant(self, epoch: int, grants: Sequence[tuple[ActorId, Lease]]) -> list[bool]:
        """Record (runner, lease) pairs, and return which were accepted. One is refused if its task has ended."""
        leases = [(lease.seq, lease.index, lease.token, lease.attempt, str(runner)) for runner, lease in grants]
        (granted,) = await self._client.run_as_leader("tasks/grant", {"epoch": epoch, "leases": leases})
        return [bool(flag) for flag in granted]

    async def revoke(self, epoch: int, slices: Sequence[tuple[int, int, Slice]]) -> None:
        """Revoke the lease of each (seq, index, slice), and store the slice's crash counts."""
        leases = [
            {"seq": seq, "index": index, "token": state.token}
            | {"crashes": state.crashes, "company": state.company, "solo_crashes": state.solo_crashes}
            | {"engine_loss": state.engine_loss}
            for seq, index, state in slices
        ]
        await self._client.run_as_leader("tasks/revoke", {"epoch": epoch, "leases": leases})

    async def dead_letter(self, epoch: int, deaths: Sequence[tuple[int, Failure]]) -> None:
        """Give each (seq, failure) task the outcome `dead`."""
        records = [{"seq": seq, "reason": why.message, "traceback": why.traceback} for seq, why in deaths]
        await self._client.run_as_leader("tasks/dead_letter", {"epoch": epoch, "deaths": records})

    async def close_if_due(self, epoch: int, batch_id: str) -> None:
        """Close a batch if its deadline or grace period has ended."""
        await self._client.run_as_leader("tasks/close", {"epoch": epoch, "batch": batch_id})

    async def commit(
        self,
        commits: Sequence[tuple[Commit, Payload]],
        progress: Sequence[Change] = (),
        max_group_bytes: int | None = None,
    ) -> list[bool]:
        """Commit attempts, each with its finished samples, and return which were accepted.

        A commit is refused unless its lease is the current one. `progress` is passed on to the scheduler. Samples that
        Redis refuses, or that take their group past `max_group_bytes`, are committed as a permanent failure.
        """
        args = {"commits": [commit for commit, _ in commits], "progress": progress, "max_group_bytes": max_group_bytes}
        payloads = [(payload, commit.seq, inline_bytes(commit)) for commit, payload in commits]
        try:
            replies = await self._blobs.run_with("tasks/commit", args, payloads)
        except RefusedError as error:
            failure = Failure.of(error)
            failed = [_failed(commit, failure) if commit.done else commit for commit, _ in commits]
            replies = await self._client.run("tasks/commit", args | {"commits": failed})
        for (commit, _), size in zip(commits, replies, strict=True):
            if max_group_bytes and size > 1:
                await self.commit([(_failed(commit, Failure.of(group_too_large(size, max_group_bytes))), b"")])
        return [bool(reply) for reply in replies]


def inline_bytes(commit: Commit) -> int:
    """Return the size past which a commit's payload is a blob.

    One script joins all the payloads of a group, so each gets its samples' share of what may travel as one value.
    """
    return INLINE_BYTES * len(commit.done) // commit.n if commit.n else INLINE_BYTES


def _failed(commit: Commit, failure: Failure) -> Commit:
    return Commit(commit.seq, commit.index, commit.token, failure=failure)
