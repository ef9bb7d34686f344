"""What the scheduler, the runners and the store say to each other about work in progress."""

import msgspec

from rollstream.wire.failure import Failure
from rollstream.wire.task import Kind


class Slice(msgspec.Struct, omit_defaults=True):
    """The samples of one task that travel together, and the history of their attempts."""

    todo: list[int] = []
    """The samples not yet committed."""
    token: str = ""
    """Of the current lease; empty while there is none."""
    runner: str = ""
    """Who holds the lease, or held the last one."""
    attempt: int = 0
    """Leases granted so far."""
    failures: int = 0
    """Attempts that ended in the workflow's exception or timeout."""
    failure: Failure | None = None
    crashes: int = 0
    """Runners that died or froze while it ran on them."""
    company: int = 0
    """Once it is in quarantine, the most slices that may run there together with it, itself included."""
    solo_crashes: int = 0


class LiveTask(msgspec.Struct, omit_defaults=True):
    """The record of a task between its admission and its outcome."""

    batch: str
    id: str
    kind: Kind
    n: int
    slices: list[Slice] = []
    admitted: float = 0
    scoring: bool = False
    """Its samples are all in, and the pipeline has it."""
    closing: bool = False
    """Its batch has closed and wants whatever samples have finished."""


class Lease(msgspec.Struct, array_like=True):
    """One attempt at a slice. `seq` numbers the task within the run, and `index` the slice within the task."""

    seq: int
    index: int
    token: str
    attempt: int
    samples: list[int]
    timeout: float
    batch: str
    kind: Kind
    task: bytes


class Commit(msgspec.Struct, omit_defaults=True):
    """How an attempt ended: the samples that finished, and why the others did not."""

    seq: int
    index: int
    token: str
    done: list[int] = []
    failure: Failure | None = None
    seconds: float = 0


class Change(msgspec.Struct, omit_defaults=True):
    """News for the scheduler about one task: a slice's new state, its progress, or with no index the task's end."""

    seq: int
    index: int | None = None
    slice: Slice | None = None
    left: int = 0
    """With no slice, the samples that the running lease has yet to finish."""
    closing: bool = False
