"""The messages and records about work in progress that the scheduler, the runners and the store exchange."""

from typing import Literal

import msgspec

from rollstream.wire.failure import Failure
from rollstream.wire.task import Kind

Pool = Literal["workflows", "offered", "named"]
"""The slots of a runner that a task's samples take. `workflows` has the `runners.slots` of the config.

A sample of the `outside` workflow may wait long for its agent, so it takes a slot that no workflow needs: in `named` if
an agent named its group, and otherwise in `offered`.
"""
_MIN_AGENT_SLOTS = 256


def pool_slots(slots: int) -> dict[Pool, int]:
    """Return the size of each of a runner's pools, given `runners.slots`."""
    return {"workflows": slots, "offered": max(slots, _MIN_AGENT_SLOTS), "named": max(slots, _MIN_AGENT_SLOTS)}


class Slice(msgspec.Struct, omit_defaults=True):
    """The samples of one task that go to one runner together, and the history of their attempts."""

    todo: list[int] = []
    """The samples not yet committed."""
    token: str = ""
    """The token of the current lease, or empty if there is none."""
    runner: str = ""
    """The runner that holds the lease, or held the last one."""
    attempt: int = 0
    """The number of leases granted so far."""
    failures: int = 0
    """The number of attempts that ended in the workflow's exception or timeout."""
    failure: Failure | None = None
    """The latest of those failures."""
    crashes: int = 0
    """The number of runners and engines whose death or freeze the slice is suspected of, since it last advanced."""
    company: int = 0
    """The most slices that may run together on the quarantine runner if this is one of them, or 0 for no limit."""
    solo_crashes: int = 0
    """The number of times that it crashed the quarantine runner, or an engine, while it ran there alone."""
    engine_loss: str = ""
    """The engine that it was last running in at a crash, and why that was lost. Empty if that crash was a runner's."""


class LiveTask(msgspec.Struct, omit_defaults=True):
    """The record of a task between its admission and its outcome."""

    batch: str
    id: str
    kind: Kind
    n: int
    slices: list[Slice] = []
    admitted: float = 0
    """The time of its admission, in Unix seconds."""
    scoring: bool = False
    """Whether generation has ended and the pipeline has its group."""
    closing: bool = False
    """Whether its batch has closed and wants a partial group of the samples that have finished."""
    pool: Pool = "workflows"


class Lease(msgspec.Struct, array_like=True):
    """One attempt at a slice. `seq` numbers the task within the run, and `index` the slice within the task."""

    seq: int
    index: int
    token: str
    attempt: int
    samples: list[int]
    timeout: float
    """The most seconds for each sample."""
    batch: str
    kind: Kind
    task: bytes
    """The encoded task."""
    isolated: bool = False
    """Whether its requests may run only in an engine that is reserved for them."""
    pool: Pool = "workflows"
    last: bool = False
    """Whether no retry is left, so that one sample's failure ends the task."""


class EngineCrash(msgspec.Struct, frozen=True):
    """A runner's report that an attempt is suspected of an engine's death."""

    engine: str
    cause: str
    """What the runner saw of the death, which may be nothing."""
    isolated: int = 0
    """How many isolated attempts had the engine to themselves, or 0 if this one was not isolated."""


class Commit(msgspec.Struct, omit_defaults=True):
    """How an attempt ended: the samples that finished, and why the others did not."""

    seq: int
    index: int
    token: str
    done: list[int] = []
    failure: Failure | None = None
    seconds: float = 0
    """How long the attempt took, which feeds the dynamic timeout."""
    n: int = 0
    """The number of samples in the whole task."""
    resumed: bool = False
    """Whether the attempt went on from journals, so that `seconds` says nothing of how long a slice takes."""
    early: bool = False
    """Whether the attempt goes on, and this only stores the samples that have finished so far."""
    without_task: bool = False
    """Whether the payload has a placeholder for the task, since an earlier one of the group has the task itself."""


class Change(msgspec.Struct, omit_defaults=True):
    """An event for the scheduler about one task: a slice's new state, a lease's progress, or the task's end."""

    seq: int
    index: int | None = None
    """The index of the slice that changed, or None if the task has ended or is closing."""
    slice: Slice | None = None
    """The slice's new state, or None if this only reports progress."""
    left: int = 0
    """The number of samples that the running lease has yet to finish, in a report of progress."""
    advanced: bool = False
    """Whether every running sample of that lease is further than in any earlier attempt."""
    closing: bool = False
    """Whether the task is to end with a partial group, so that its running leases must stop and commit."""
