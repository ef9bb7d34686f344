"""The journal: small records, in one order, of all that has happened in a run. The archive keeps every one."""

from typing import Literal, get_args

import msgspec

from rollstream.errors import InputError
from rollstream.wire.task import Kind

OutcomeName = Literal["delivered", "evaluated", "filtered", "stale", "cancelled", "dead"]
OUTCOMES: tuple[OutcomeName, ...] = get_args(OutcomeName)


class Summary(msgspec.Struct, omit_defaults=True):
    """What is known of a group without decoding it."""

    rewards: list[float] = []
    """One for each scored sample."""
    metrics: dict[str, float] = {}
    samples: int = 0
    tokens: int = 0
    """Response tokens, over all samples."""
    oldest_version: int = 0
    newest_version: int = 0
    taskset: str | None = None
    row: int | None = None


class Closing(msgspec.Struct, omit_defaults=True):
    """When a batch closes before all its tasks have ended, and what then becomes of the rest."""

    at_least: int | None = None
    """Close `grace` seconds after this many tasks have been delivered or evaluated."""
    grace: float = 0
    deadline: float | None = None
    """Seconds from the submission."""
    rest: Literal["carry", "cancel", "partial"] = "carry"
    """Carried on and delivered late, cancelled, or cut short and delivered with the samples that had finished."""

    def __post_init__(self) -> None:
        if self.rest not in ("carry", "cancel", "partial"):
            raise InputError(f"rest is 'carry', 'cancel' or 'partial', not {self.rest!r}")
        if self.at_least is not None and self.at_least < 1:
            raise InputError("at_least must be 1 or more")
        if not all(0 <= seconds < 1e9 for seconds in (self.grace, self.deadline or 0)):
            raise InputError("grace and deadline are seconds, 0 or more")


class Entry(msgspec.Struct, kw_only=True, omit_defaults=True, tag_field="type"):
    position: int
    """Consecutive from 1."""
    time: float


class Submitted(Entry, tag="submitted"):
    batch: str
    kind: Kind
    size: int
    digest: str
    first_seq: int
    closing: Closing = msgspec.field(default_factory=Closing)


class Outcome(Entry, tag="outcome"):
    seq: int
    batch: str
    task_id: str
    kind: Kind
    outcome: OutcomeName
    reason: str = ""
    traceback: str = ""
    offset: int = 0
    """Of a delivered group: consecutive from 1."""
    size: int = 0
    """Bytes of the group that is kept with this record, if any."""
    summary: Summary = msgspec.field(default_factory=Summary)
    payload: bytes = b""
    """In the archive, a dead task as it was submitted, so that it can be retried after a restore."""


class Retried(Entry, tag="retried"):
    """Undoes the `dead` outcome of the task that was numbered `seq`."""

    seq: int
    batch: str
    task_id: str


class Closed(Entry, tag="closed"):
    batch: str
    reason: str


class Sealed(Entry, tag="sealed"):
    """The groups of a step, fixed for good."""

    step: int
    offsets: list[int] = []
    size: int = 0
    batch: str | None = None
    """Where a step is one submitted batch, that batch."""


class Published(Entry, tag="published"):
    """A version of the weights, announced once its files were complete."""

    version: int
    step: int
    """The last step that the trainer had trained on."""
    name: str
    """What its transport knows it by."""
    transport: str | None = None
    """None where it has no files, which only `sim` takes."""
    engines: list[int] | None = None
    """The indexes of those that it is for; None is all."""
    in_flight: bool = False
    rolling: bool = False


class Refused(Entry, tag="refused"):
    """An engine could not take this version, so the one before stands."""

    version: int
    reason: str


Record = Submitted | Outcome | Retried | Closed | Sealed | Published | Refused
