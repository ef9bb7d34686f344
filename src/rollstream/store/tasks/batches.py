"""The producers' side of the store: submitting and cancelling batches, reading their records, retrying dead tasks."""

import hashlib
from collections.abc import Sequence

import msgspec

from rollstream.errors import BatchConflictError, InputError
from rollstream.store.blobs.reference import SCRIPT_BYTES
from rollstream.store.client import RedisClient
from rollstream.store.keys import Key
from rollstream.wire import Kind, Task, decode_task, encode_task
from rollstream.wire.journal import BatchStage, Closing, Outcome, SetEpoch
from rollstream.wire.limits import check_batch, check_task

_RETRIED_AT_ONCE = 1000


class Tally(msgspec.Struct):
    """The running statistics of one metric over a batch's tasks."""

    count: int
    sum: float
    min: float
    max: float
    last: float


class BatchRecord(msgspec.Struct):
    """A batch's counts and metrics, as the ledger keeps them."""

    kind: Kind
    size: int
    pending: int
    outcomes: dict[str, int]
    position: int
    """The journal position of the batch's submission."""
    last_position: int = 0
    """The journal position of the batch's latest outcome."""
    lost: int = 0
    """How many unfinished tasks Redis lost. They are back once the batch is submitted again."""
    closed: str | None = None
    """The reason why the batch closed, or None while it is open."""
    metrics: dict[str, Tally] = {}
    withdrawn: bool = False
    """Whether a rewind has taken its unused tasks out of the ledger, so that its id may be submitted anew."""
    earlier: int = 0
    """How many of its tasks had their outcomes before it was withdrawn and submitted anew."""


class Origin(msgspec.Struct):
    """Where the feeder took a batch from. All but `rewound` goes into the batch's `Submitted` record."""

    rows: Sequence[tuple[str, str]]
    stage: BatchStage | None = None
    epochs: Sequence[SetEpoch] = ()
    rewound: int | None = None
    """The latest rewind that the feeder knows of. The batch is ignored if there has been another."""


def digest_of(tasks: Sequence[Task], kind: Kind) -> str:
    """Return the `Submitted.digest` of a batch of these tasks that has no `Closing`."""
    return _digest(kind, None, [encode_task(task) for task in _with_ids(tasks)])


def _digest(kind: Kind, closing: Closing | None, payloads: list[bytes]) -> str:
    return hashlib.blake2b(msgspec.msgpack.encode((kind, closing, payloads)), digest_size=12).hexdigest()


def _with_ids(tasks: Sequence[Task]) -> list[Task]:
    return [task if task.id else msgspec.structs.replace(task, id=str(i)) for i, task in enumerate(tasks)]


class Batches:
    """A run's batches and dead tasks."""

    def __init__(self, client: RedisClient) -> None:
        self._client = client

    async def submit(
        self,
        batch_id: str,
        tasks: Sequence[Task],
        kind: Kind = "train",
        closing: Closing | None = None,
        *,
        origin: Origin | None = None,
    ) -> bool:
        """Queue a whole batch. Returns False if the same batch had been submitted already.

        The feeder's batches have an `origin`. They never reset the circuit breaker, since the feeder replaces dead
        tasks by itself.
        """
        tasks = _with_ids(tasks)
        payloads = [encode_task(task) for task in tasks]
        for task, payload in zip(tasks, payloads, strict=True):
            check_task(task, payload)
        check_batch(batch_id, kind, tasks, payloads)
        closing = None if closing == Closing() else closing
        digest = _digest(kind, closing, payloads)
        args = {"batch": batch_id, "kind": kind, "digest": digest, "closing": closing, "from_feeder": bool(origin)}
        args |= msgspec.structs.asdict(origin) if origin else {}
        columns = {"ids": [task.id for task in tasks], "ns": [task.n for task in tasks]}
        columns["workflows"] = [task.workflow or "" for task in tasks]
        reply = await self._client.run("tasks/submit", args | columns, payloads)
        if reply == b"conflict":
            raise BatchConflictError(
                f"batch {batch_id!r} was submitted before with other content; give this one a new id"
            )
        return bool(reply == b"ok")

    async def get(self, batch_id: str) -> BatchRecord | None:
        packed = await self._client.call("HGET", self._client.key(Key.BATCHES), batch_id)
        return msgspec.msgpack.decode(packed, type=BatchRecord) if packed else None

    async def get_many(self, batch_ids: Sequence[str]) -> list[BatchRecord | None]:
        found = await self._client.call("HMGET", self._client.key(Key.BATCHES), *batch_ids)
        return [msgspec.msgpack.decode(packed, type=BatchRecord) if packed else None for packed in found]

    async def cancel(self, batch_id: str, reason: str, rest: str = "cancel") -> None:
        """Close a batch now. `rest` is what becomes of its unfinished tasks, as in `Closing`."""
        await self._client.run("recovery/write_off", {"batch": batch_id, "reason": reason})
        if await self._client.run("tasks/close", {"batch": batch_id, "reason": reason, "rest": rest}) == [b"unknown"]:
            raise InputError(f"there is no batch {batch_id!r}")

    async def end_of_data(self, ended: bool = True, *, rewound: int | None = None) -> None:
        """Signal that no more training tasks will come, or with `ended=False` withdraw that.

        `rewound` is as in `Origin`.
        """
        await self._client.run("tasks/end_of_data", {"ended": ended, "rewound": rewound})

    async def dead(self) -> list[Outcome]:
        """List the outcomes of the dead tasks, oldest first."""
        packed = await self._client.call("HVALS", self._client.key(Key.DEAD))
        return sorted((msgspec.msgpack.decode(item, type=Outcome) for item in packed), key=lambda dead: dead.position)

    async def dead_task(self, seq: int) -> Task | None:
        payload = await self._client.call("HGET", self._client.key(Key.DEAD_TASKS), seq)
        return decode_task(payload) if payload else None

    async def retry(self, seqs: Sequence[int]) -> int:
        """Queue dead tasks again. Returns how many of them were dead."""
        retried = first = 0
        while page := seqs[first : first + _RETRIED_AT_ONCE]:
            count, seen = await self._client.run("tasks/retry", {"seqs": page, "bytes": SCRIPT_BYTES})
            retried, first = retried + count, first + seen
        return retried

    async def reset_breaker(self) -> None:
        """Admit tasks again, if the first ones have all died. `lua/lib/breaker.lua` has the rules."""
        await self._client.run("tasks/reset_breaker", {})
