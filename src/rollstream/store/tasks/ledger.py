"""Reads the ledger: the counters that account for every task of a run. `lua/lib/ledger.lua` maintains them."""

import msgspec

from rollstream.store.client import RedisClient
from rollstream.util.formatting import counted, one_line
from rollstream.util.logs import redact
from rollstream.wire.journal import OUTCOMES, RECOVERY


class Breaker(msgspec.Struct):
    """The circuit breaker, while it holds queued tasks back. `lua/lib/breaker.lua` has its rules."""

    deaths: int
    """How many training tasks have died of the one cause."""
    reason: str
    """The reason of the first of them."""
    in_flight: int
    """How many training tasks may still succeed, and so end the pause. At 0, only the user can end it."""

    def __post_init__(self) -> None:
        self.reason = redact(self.reason)

    def explain(self) -> str:
        """Return a sentence with the cause of the pause, and the way out."""
        remedy = "Mend that and restart the run; `rollstream dead retry` queues the dead tasks again"
        if self.in_flight:
            remedy = f"Admission resumes if any of the {counted(self.in_flight, 'task')} in flight succeeds"
        cause = one_line(self.reason, 300).rstrip(".")
        return f"paused: no task has succeeded, and {self.deaths:,} have died of one cause: {cause}. {remedy}"


class Ledger(msgspec.Struct, kw_only=True):
    """A consistent snapshot of a run's counters.

    Two identities hold in every snapshot, since one script reads it and each change of a task's state is one script:

    - `submitted` is `pending` plus the sum of `outcomes`.
    - `pending` is `queued` plus `running` plus `scoring`.
    """

    submitted: int
    pending: int
    outcomes: dict[str, int]
    queued: int
    running: int
    scoring: int
    pending_train: int
    samples: dict[str, int]
    """The number of samples, by their task's outcome."""
    tokens: dict[str, int]
    """The number of response tokens, by their task's outcome."""
    recovery: dict[str, int] = {}
    """The totals of `RECOVERY` over the groups that have an outcome."""
    mean_reward: float | None
    ended: bool
    """Whether the producers have signalled that no more training tasks will come."""
    sealed: int
    """The last step that has been sealed."""
    unsealed: int
    """The number of delivered groups that belong to no step yet."""
    acked: int
    """The last step that the trainer has acknowledged."""
    position: int
    """The position of the latest journal record."""
    offset: int
    """The offset of the latest delivered group."""
    archived: int
    """The journal position up to which the archive is complete."""
    bytes: int
    """The size of all the groups in Redis: those in the pipeline, those delivered, and those of dead tasks."""
    journal_bytes: int = 0
    """The size of the journals of the samples in progress."""
    other_bytes: int = 0
    """The size of the rest of the run in Redis, as last measured. `pipeline.max_bytes` bounds the sum of the three."""
    version: int
    weights_step: int
    """The trainer step of the oldest weights that any engine serves."""
    limit: int | None
    """The last step that may be admitted now."""
    held: str | None
    """Why no task is admitted, as one of the limits that `lua/lib/pacing.lua` names."""
    breaker: Breaker | None = None
    """The circuit breaker, if `held` is `dead`."""
    full: str | None = None
    """A message that says what is full, if the run's disk or Redis is."""
    lost: int = 0
    """Tasks that a restore could not bring back. They count as submitted once their batch is submitted again."""
    restored: float = 0
    """When Redis was last restored from the archive."""
    rewound: int = 0
    """The position of the latest `Rewound` record, or 0."""
    rewound_step: int = 0
    rewound_offset: int = 0
    """The offset of the last group that was delivered before that rewind."""
    awaits_weights: bool = False
    """Whether the engines have yet to load weights that may generate after that rewind."""
    leading: bool
    """Whether some scheduler holds the leader lock."""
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
        recovery={name: get(f"recovery:{name}") for name in RECOVERY},
        mean_reward=float(meta[b"reward_sum"]) / get("reward_count") if get("reward_count") else None,
        ended=bool(get("ended")),
        sealed=get("sealed"),
        unsealed=view["unsealed"],
        acked=get("acked"),
        position=get("position"),
        offset=get("offset"),
        archived=get("archived"),
        bytes=sum(map(get, ("bytes", "work_bytes", "unowned_bytes", "dead_bytes"))),
        journal_bytes=get("episode_bytes"),
        other_bytes=get("other_bytes"),
        version=get("version"),
        weights_step=get("weights_step"),
        limit=view.get("limit"),
        held=view.get("held"),
        breaker=Breaker(**view["breaker"]) if "breaker" in view else None,
        full=(meta.get(b"full:disk") or meta.get(b"full:memory") or b"").decode() or None,
        lost=get("lost"),
        restored=float(meta.get(b"restored", 0)),
        rewound=get("rewound"),
        rewound_step=get("rewound_step"),
        rewound_offset=get("rewound_offset"),
        awaits_weights=view.get("awaits_weights", False),
        leading=view["leading"],
        now=view["now"],
    )
