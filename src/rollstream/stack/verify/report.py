"""What `rollstream verify` reports. docs/repair.md lists the kinds of damage."""

from typing import Literal

import msgspec

from rollstream.store.recovery.losses import MissingTasks
from rollstream.wire.journal import Outcome

DamageKind = Literal["groups", "records", "copy", "gap", "checkpoint", "redis", "feeder"]


class DamagedGroup(msgspec.Struct):
    """A damaged group, by its task."""

    batch: str
    task: str
    offset: int
    """Its number among the delivered groups, or 0 if it was not delivered, as an eval's is not."""

    @staticmethod
    def of(outcome: Outcome) -> "DamagedGroup":
        return DamagedGroup(outcome.batch, outcome.task_id, outcome.offset)


class Damage(msgspec.Struct):
    """One damaged or missing file, or a part of the run that no file has."""

    kind: DamageKind
    message: str
    groups: list[DamagedGroup] = []


class VerifyReport(msgspec.Struct):
    """The result of checking a run's folder, or of repairing it."""

    damage: list[Damage] = []
    """What is damaged now."""
    repaired: list[Damage] = []
    """What was damaged before this repair."""
    actions: list[str] = []
    """What this repair did."""
    missing: list[MissingTasks] = []
    """The tasks that only their producer can bring back. The files can be sound without them."""
    not_checked: list[str] = []
    files: int = 0
    """The number of archive files that were checked. `groups` and `bytes` are what they hold."""
    groups: int = 0
    bytes: int = 0

    @property
    def sound(self) -> bool:
        return not self.damage
