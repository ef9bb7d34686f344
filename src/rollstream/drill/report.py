"""The drill's figures, by kind of fault."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from statistics import median

import msgspec

from rollstream.drill.checker import Findings
from rollstream.drill.event_log import Start
from rollstream.drill.faults import KINDS, Fault


class FaultRow(msgspec.Struct):
    faults: int
    lost: int
    duplicated: int
    corrupt: int
    """These three count tasks."""
    redone: int
    """Samples that were started again."""
    recovery_median: float | None
    recovery_max: float | None
    """Seconds until the reader had every task submitted before the fault, and the first batch after it."""
    takeover_max: float | None
    """Seconds until a runner's samples had all started elsewhere, or the standby was seen to lead."""


class DrillReport(msgspec.Struct):
    passed: bool
    error: str | None
    """Why the drill ended early, if it did."""
    seed: int
    tasks: int
    seconds: float
    heartbeat: float
    crashes: dict[str, int]
    """Services that ended without having been killed, by role."""
    total: FaultRow
    kinds: dict[str, FaultRow]


def rows(faults: Sequence[Fault], findings: Findings, starts: Sequence[Start]) -> tuple[FaultRow, dict[str, FaultRow]]:
    """The total, and a row for each kind.

    Harm is put down to the fault that its task was submitted for, and work redone to the one that hit its runner.
    """
    firsts = [fault.tasks.start for fault in faults]

    def owner(task: str) -> int:
        return bisect_right(firsts, int(task)) - 1 if task.isdecimal() else 0

    lost, duplicated, corrupt = (
        Counter(map(owner, ids)) for ids in (findings.lost, findings.duplicated, findings.corrupt)
    )
    hit = {fault.pid: index for index, fault in enumerate(faults) if fault.kind.role.name == "runner"}
    takeovers = [[fault.succeeded - fault.struck] if fault.succeeded and fault.struck else [] for fault in faults]
    redone = Counter[int]()
    latest: dict[tuple[str, int], Start] = {}
    for start in starts:
        if before := latest.get((start.task, start.sample)):
            index = hit.get(before.pid)
            if index is not None and (struck := faults[index].struck) and struck < start.time:
                takeovers[index].append(start.time - struck)
            else:
                index = owner(start.task)
            redone[index] += 1
        latest[start.task, start.sample] = start

    def row(name: str | None) -> FaultRow:
        chosen = {i: fault for i, fault in enumerate(faults) if name in (None, fault.kind.name)}
        recoveries = [round(f.recovered - f.struck, 2) for f in chosen.values() if f.recovered and f.struck]
        return FaultRow(
            sum(fault.struck is not None for fault in chosen.values()),
            sum(lost[index] for index in chosen),
            sum(duplicated[index] for index in chosen),
            sum(corrupt[index] for index in chosen),
            sum(redone[index] for index in chosen),
            round(median(recoveries), 2) if recoveries else None,
            max(recoveries, default=None),
            max((round(took, 2) for index in chosen for took in takeovers[index]), default=None),
        )

    planned = {fault.kind for fault in faults}
    return row(None), {kind.name: row(kind.name) for kind in KINDS if kind in planned}


def table(found: DrillReport) -> str:
    heads = ("faults", "lost", "duplicated", "corrupt", "redone", "recovery s", "at worst", "takeover s")
    lines = [f"{'':<17}" + "".join(f"{head:>{len(head) + 2}}" for head in heads)]
    for name, row in (*found.kinds.items(), ("all", found.total)):
        cells = ["-" if v is None else f"{v:.1f}" if isinstance(v, float) else v for v in msgspec.structs.astuple(row)]
        lines.append(f"{name:<17}" + "".join(f"{c:>{len(head) + 2}}" for c, head in zip(cells, heads, strict=True)))
    total = found.total
    return "\n".join(
        [
            *lines,
            "",
            "redone: samples started again. recovery: until the reader had all earlier tasks and a new batch (median).",
            "takeover: until a runner's work ran elsewhere or the standby led, at worst.",
            f"A freeze's times include the drill's heartbeat of {found.heartbeat:g} s.",
            "",
            *(f"The {role} crashed {count} times by itself: see its log." for role, count in found.crashes.items()),
            *([f"The drill ended early: {found.error}."] if found.error else []),
            f"{'PASSED' if found.passed else 'FAILED'}: {total.lost} lost, {total.duplicated} duplicated and "
            f"{total.corrupt} corrupt of {found.tasks:,} tasks, over {total.faults} faults in {found.seconds:.0f} s "
            f"(seed {found.seed})",
        ]
    )
