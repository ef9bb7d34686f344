"""The drill's report: its figures for each kind of fault, and the table that shows them."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from statistics import median

import msgspec

from rollstream.drill.checker import Coverage, Findings
from rollstream.drill.event_log import Start
from rollstream.drill.faults import KINDS, Fault


class FaultRow(msgspec.Struct):
    """The figures for one kind of fault, or for all. `lost`, `duplicated`, `corrupt` and `stale` count tasks."""

    faults: int
    lost: int
    duplicated: int
    corrupt: int
    stale: int
    redone: int
    """The number of samples that were started again."""
    recovery_median: float | None
    recovery_max: float | None
    """The most seconds until the reader had every task submitted before a fault, and the first batch after it."""
    takeover_max: float | None
    """The most seconds until a runner's samples had all started elsewhere, or the standby was seen to lead."""


class DrillReport(msgspec.Struct):
    """The result of a drill, which `rollstream drill --json` prints."""

    passed: bool
    error: str | None
    """Why the drill ended early, if it did."""
    seed: int
    tasks: int
    seconds: float
    heartbeat: float
    max_staleness: int
    coverage: Coverage
    crashes: dict[str, int]
    """The number of times that each role's services exited without having been killed."""
    total: FaultRow
    kinds: dict[str, FaultRow]


def rows(faults: Sequence[Fault], findings: Findings, starts: Sequence[Start]) -> tuple[FaultRow, dict[str, FaultRow]]:
    """Return the row of totals, and a row for each kind of fault.

    A harmed task is attributed to the fault that it was submitted around. A restarted sample is attributed to the fault
    that hit its runner, if one did.
    """
    firsts = [fault.tasks.start for fault in faults]

    def fault_index(task: str) -> int:
        return bisect_right(firsts, int(task)) - 1 if task.isdecimal() else 0

    lost, duplicated, corrupt, stale = (
        Counter(map(fault_index, ids)) for ids in (findings.lost, findings.duplicated, findings.corrupt, findings.stale)
    )
    hit = {fault.pid: index for index, fault in enumerate(faults) if fault.kind.role.name == "runner"}
    takeovers = [[f.taken_over_at - f.injected_at] if f.taken_over_at and f.injected_at else [] for f in faults]
    redone = Counter[int]()
    latest: dict[tuple[str, int], Start] = {}
    for start in starts:
        if before := latest.get((start.task, start.sample)):
            index = hit.get(before.pid)
            if index is not None and (injected_at := faults[index].injected_at) and injected_at < start.time:
                takeovers[index].append(start.time - injected_at)
            else:
                index = fault_index(start.task)
            redone[index] += 1
        latest[start.task, start.sample] = start

    def row(name: str | None) -> FaultRow:
        chosen = {i: fault for i, fault in enumerate(faults) if name in (None, fault.kind.name)}
        recoveries = [
            round(f.recovered_at - f.injected_at, 2) for f in chosen.values() if f.recovered_at and f.injected_at
        ]
        return FaultRow(
            sum(fault.injected_at is not None for fault in chosen.values()),
            sum(lost[index] for index in chosen),
            sum(duplicated[index] for index in chosen),
            sum(corrupt[index] for index in chosen),
            sum(stale[index] for index in chosen),
            sum(redone[index] for index in chosen),
            round(median(recoveries), 2) if recoveries else None,
            max(recoveries, default=None),
            max((round(took, 2) for index in chosen for took in takeovers[index]), default=None),
        )

    planned = {fault.kind for fault in faults}
    return row(None), {kind.name: row(kind.name) for kind in KINDS if kind in planned}


def table(report: DrillReport) -> str:
    heads = ("faults", "lost", "duplicated", "corrupt", "stale", "redone", "recovery s", "at worst", "takeover s")
    lines = [f"{'':<17}" + "".join(f"{head:>{len(head) + 2}}" for head in heads)]
    for name, row in (*report.kinds.items(), ("all", report.total)):
        cells = ["-" if v is None else f"{v:.1f}" if isinstance(v, float) else v for v in msgspec.structs.astuple(row)]
        lines.append(f"{name:<17}" + "".join(f"{c:>{len(head) + 2}}" for c, head in zip(cells, heads, strict=True)))
    total, covered = report.total, report.coverage
    untried = [kind.name for kind in KINDS if kind.name not in report.kinds or not report.kinds[kind.name].faults]
    return "\n".join(
        [
            *lines,
            "",
            f"stale: delivered past the bound of {report.max_staleness} steps.",
            "redone: samples started again. recovery: until the reader had all earlier tasks and a new batch (median).",
            "takeover: until a runner's work ran elsewhere or the standby led, at worst.",
            f"A freeze's times include the drill's heartbeat of {report.heartbeat:g} s.",
            "",
            f"{covered.publications:,} publications, {covered.restores} restores of the reader and "
            f"{covered.large_groups} large groups. The highest staleness was {covered.staleness_max}.",
            *([f"Faults that did not occur: {', '.join(untried)}."] if untried else []),
            *(f"The {role} crashed {count} times by itself: see its log." for role, count in report.crashes.items()),
            *([f"The drill ended early: {report.error}."] if report.error else []),
            f"{'PASSED' if report.passed else 'FAILED'}: {total.lost} lost, {total.duplicated} duplicated, "
            f"{total.corrupt} corrupt and {total.stale} too stale of {report.tasks:,} tasks, "
            f"over {total.faults} faults in {report.seconds:.0f} s (seed {report.seed})",
        ]
    )
