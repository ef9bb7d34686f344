"""The kinds of fault, and the seeded order in which they come."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rollstream.errors import InputError
from rollstream.util.loading import suggest

HEARTBEAT = 3.0
"""The drill's `scheduler.heartbeat`. The default would make each freeze take most of half a minute."""
EPISODE_HEARTBEAT = 10.0
"""The episode drill's heartbeat. It freezes nothing, and a busy runner that is taken for frozen is one more fault."""
EPISODE_SECONDS = 30.0
"""The default length of an episode in the episode drill, which is also the time between its faults."""


@dataclass(frozen=True)
class Target:
    """A role that faults are aimed at, and how many processes it has."""

    name: str
    count: int = 1
    replaced: bool = True
    """Whether the run replaces a frozen process. If so, the drill never resumes one."""


ROLES = (
    Target("runner", count=2),
    Target("engine", count=2),
    Target("scheduler", count=2),
    Target("pipeline"),
    Target("scorer", count=2),
    Target("gateway"),
    Target("redis"),
    Target("reader", replaced=False),
    # Ray's processes are its head, its GCS server and its raylet.
    Target("ray", count=3),
)
_ROLE = {role.name: role for role in ROLES}
STACK = Target("stack")
"""Every process of the run at once. The reader is not the run's."""


@dataclass(frozen=True)
class FaultKind:
    """An action against a role.

    `kill` and `freeze` hit one of its processes. `pause` stops the leading scheduler until it is deposed, `drop`
    discards Redis's replies, and `restore` sends the reader back to an older checkpoint.
    """

    action: Literal["kill", "freeze", "pause", "drop", "restore"]
    role: Target

    @property
    def name(self) -> str:
        return "drop-replies" if self.action == "drop" else f"{self.action}-{self.role.name}"


KINDS = (
    *(kind for role in ROLES for kind in (FaultKind("kill", role), FaultKind("freeze", role))),
    FaultKind("pause", _ROLE["scheduler"]),
    FaultKind("drop", _ROLE["redis"]),
    FaultKind("restore", _ROLE["reader"]),
)
EPISODE_KINDS = tuple(FaultKind("kill", role) for role in (_ROLE["runner"], _ROLE["engine"], STACK))
"""The kinds of fault in the episode drill."""


@dataclass
class Fault:
    """One planned fault, and what was observed of it. Times are wall-clock, which all the drill's processes share."""

    kind: FaultKind
    tasks: range
    """The numbers of the tasks that are submitted around the fault."""
    choice: int
    """A random number that picks the victim among the role's processes, and the fault's large group."""
    pid: int | None = None
    injected_at: float | None = None
    recovered_at: float | None = None
    """The time by which the reader had every task submitted before the fault, and the first batch after it.

    In the episode drill, it is the time by which the victims' replacements were up.
    """
    taken_over_at: float | None = None
    """The time at which the standby scheduler was seen to lead."""
    victim_died: bool = False


def plan(
    count: int, batches: int, batch_size: int, seed: int, only: Sequence[str] = (), kinds: Sequence[FaultKind] = KINDS
) -> list[Fault]:
    """Plan `count` faults, in shuffled rounds of every kind, and give each an equal share of the batches."""
    named = {kind.name: kind for kind in kinds}
    for name in only:
        if name not in named:
            raise InputError(f"there is no fault {name!r}: {suggest(name, named)}")
    kinds, rng = [named[name] for name in only] or list(kinds), random.Random(seed)
    order: list[FaultKind] = []
    while len(order) < count:
        order += rng.sample(kinds, len(kinds))
    edges = [batches * index // count * batch_size for index in range(count + 1)]
    return [Fault(order[i], range(edges[i], edges[i + 1]), rng.randrange(1 << 16)) for i in range(count)]
