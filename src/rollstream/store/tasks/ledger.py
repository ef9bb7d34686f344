"""A consistent snapshot of a run's counters."""

import msgspec

from rollstream.store.client import RedisClient
from rollstream.wire.journal import OUTCOMES


class Ledger(msgspec.Struct, kw_only=True):
    """`submitted` is always `pending` plus the sum of `outcomes`, and `pending` is queued, running or scoring."""

    submitted: int
    pending: int
    outcomes: dict[str, int]
    queued: int
    running: int
    scoring: int
    pending_train: int
    samples: dict[str, int]
    tokens: dict[str, int]
    """Like `samples`, by outcome."""
    mean_reward: float | None
    ended: bool
    """The producers have said that no more training tasks will come."""
    sealed: int
    unsealed: int
    acked: int
    position: int
    offset: int
    archived: int
    bytes: int
    version: int
    weights_step: int
    """The trainer's step of the weights that every engine has."""
    limit: int | None
    """The last step that may be admitted now."""
    held: str | None
    """Why the next queued training task is not admitted: `staleness`, `backpressure` or `archive`."""
    full: str | None = None
    """What there is no room for, in words: on the run's disk, or in Redis."""
    lost: int = 0
    """Tasks that a restore could not bring back. They count as submitted once their batch is submitted again."""
    restored: float = 0
    """When Redis was last restored from the archive."""
    leading: bool
    now: float


async def read_ledger(client: RedisClient) -> Ledger:
    flat, packed = await client.run("tasks/inspect", {})
    meta, view = dict(zip(flat[::2], flat[1::2], strict=True)), msgspec.msgpack.decode(packed)

    def get(name: str) -> int:
        return int(meta.get(name.encode(), 0))

    def by_outcome(name: str) -> dict[str, int]:
        return {outcome: get(f"{name}:{outcome}") for outcome in OUTCOMES}

    pending = get("pending:train") + get("pending:eval")
    return Ledger(
        submitted=get("submitted"),
        pending=pending,
        outcomes=by_outcome("outcome"),
        queued=pending - view["live"],
        running=view["live"] - get("scoring"),
        scoring=get("scoring"),
        pending_train=get("pending:train"),
        samples=by_outcome("samples"),
        tokens=by_outcome("tokens"),
        mean_reward=float(meta[b"reward_sum"]) / get("reward_count") if get("reward_count") else None,
        ended=bool(get("ended")),
        sealed=get("sealed"),
        unsealed=view["unsealed"],
        acked=get("acked"),
        position=get("position"),
        offset=get("offset"),
        archived=get("archived"),
        bytes=get("bytes"),
        version=get("version"),
        weights_step=get("weights_step"),
        limit=view.get("limit"),
        held=view.get("held"),
        full=(meta.get(b"full:disk") or meta.get(b"full:memory") or b"").decode() or None,
        lost=get("lost"),
        restored=float(meta.get(b"restored", 0)),
        leading=view["leading"],
        now=view["now"],
    )
