"""The kinds of fault, and the seeded order in which they come."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rollstream.errors import InputError
from rollstream.util.loading import suggest

HEARTBEAT = 3.0
"""The drill's `scheduler.heartbeat`. The default would make each freeze take most of half a minute."""


@dataclass(frozen=True)
class Target:
    name: str
    count: int = 1
    replaced: bool = False
    """Another takes over from a frozen one, so it stays frozen until that has happened. Others thaw after a while."""


ROLES = (
    Target("runner", count=2, replaced=True),
    Target("engine", count=2, replaced=True),
    Target("scheduler", count=2, replaced=True),
    Target("pipeline"),
    Target("scorer", count=2),
    Target("gateway"),
    Target("redis"),
    Target("reader"),
)


@dataclass(frozen=True)
class FaultKind:
    action: Literal["kill", "freeze", "drop"]
    role: Target

    @property
    def name(self) -> str:
        return "drop-replies" if self.action == "drop" else f"{self.action}-{self.role.name}"


KINDS = (
    *(kind for role in ROLES for kind in (FaultKind("kill", role), FaultKind("freeze", role))),
    FaultKind("drop", Target("redis")),
)


@dataclass
class Fault:
    """One fault, and what was seen of it. Times are by the wall clock, which all the drill's processes share."""

    kind: FaultKind
    tasks: range
    """The numbers of the tasks that are submitted around it."""
    choice: int
    """Picks the victim among the role's processes."""
    pid: int | None = None
    struck: float | None = None
    recovered: float | None = None
    """When the reader had every task submitted before the fault, and the first batch submitted after it."""
    succeeded: float | None = None
    """When the standby was seen to lead."""


def plan(count: int, batches: int, batch_size: int, seed: int, only: Sequence[str] = ()) -> list[Fault]:
    """Rounds of every kind, each shuffled, with an equal share of the batches for each fault."""
    named = {kind.name: kind for kind in KINDS}
    for name in only:
        if name not in named:
            raise InputError(f"there is no fault {name!r}: {suggest(name, named)}")
    kinds, chance = [named[name] for name in only] or list(KINDS), random.Random(seed)
    order: list[FaultKind] = []
    while len(order) < count:
        order += chance.sample(kinds, len(kinds))
    edges = [batches * index // count * batch_size for index in range(count + 1)]
    return [Fault(order[i], range(edges[i], edges[i + 1]), chance.randrange(1 << 16)) for i in range(count)]
