"""The drill's report: its figures for each kind of fault, and the table that shows them."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import msgspec

from rollstream.drill import event_log, workload
from rollstream.drill.checker import Coverage, Findings, coverage
from rollstream.drill.event_log import Start
from rollstream.drill.faults import EPISODE_KINDS, KINDS, STACK, Fault
from rollstream.wire import Task

MAX_SHARE_AGAIN = 0.05
"""The largest share of the generated tokens that the episode drill's faults may cost."""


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


class EpisodeFigures(msgspec.Struct):
    """The figures that only the episode drill has."""

    tokens_generated: int
    """The tokens that the engines generated, including those of decoding steps that a fault cut short."""
    tokens_delivered: int
    share_generated_again: float
    """The share of the generated tokens that were not delivered."""
    tokens_again_by_fault: dict[str, int]
    effects_applied_twice: int
    """The number of times that an effect of a delivered episode was repeated in its sandbox."""
    effects_not_in_episode: int
    """The effects in a delivered episode's sandbox that none of its turns asked for."""
    sandboxes_left: int
    once_effects: int
    """The `once` effects of the delivered episodes, all of which were checked."""
    replies_resumed: int
    """The delivered replies whose tokens came from more than one request."""
    episodes_restarted: int
    """The episodes that started over in a new sandbox, as one must if its `once` effect is interrupted."""
    turns_restarted: int
    """The effects that those had applied by then."""

    @property
    def passed(self) -> bool:
        harmed = self.effects_applied_twice or self.effects_not_in_episode or self.sandboxes_left
        return not harmed and self.share_generated_again <= MAX_SHARE_AGAIN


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
    episodes: EpisodeFigures | None = None


def make_report(
    folder: Path,
    faults: Sequence[Fault],
    tasks: Sequence[Task],
    findings: Findings,
    *,
    error: str | None,
    seed: int,
    seconds: float,
    heartbeat: float,
    crashes: Counter[str],
    episodes: EpisodeFigures | None = None,
) -> DrillReport:
    """Build the report of a drill whose event logs are in `folder`."""
    total, kinds = rows(faults, findings, event_log.starts(folder).read_new())
    harmed = total.lost or total.duplicated or total.corrupt or total.stale
    return DrillReport(
        passed=not (error or harmed) and (not episodes or episodes.passed),
        error=error,
        seed=seed,
        tasks=len(tasks),
        seconds=round(seconds, 1),
        heartbeat=heartbeat,
        max_staleness=workload.MAX_STALENESS,
        coverage=coverage(tasks, event_log.readings(folder).read_new()),
        crashes=dict(crashes),
        total=total,
        kinds=kinds,
        episodes=episodes,
    )


def rows(faults: Sequence[Fault], findings: Findings, starts: Sequence[Start]) -> tuple[FaultRow, dict[str, FaultRow]]:
    """Return the row of totals, and a row for each kind of fault.

    A harmed task is attributed to the fault that it was submitted around. A restarted sample is attributed to the fault
    that hit its runner, alone or with the whole stack, if one did.
    """
    firsts = [fault.tasks.start for fault in faults]

    def fault_index(task: str) -> int:
        return bisect_right(firsts, int(task)) - 1 if task.isdecimal() else 0

    lost, duplicated, corrupt, stale = (
        Counter(map(fault_index, ids)) for ids in (findings.lost, findings.duplicated, findings.corrupt, findings.stale)
    )
    hit = {fault.pid: index for index, fault in enumerate(faults) if fault.kind.role.name == "runner"}
    stack_kills = {f.injected_at: index for index, f in enumerate(faults) if f.kind.role is STACK and f.injected_at}
    takeovers = [[f.taken_over_at - f.injected_at] if f.taken_over_at and f.injected_at else [] for f in faults]
    redone = Counter[int]()
    latest: dict[tuple[str, int], Start] = {}
    for start in starts:
        if before := latest.get((start.task, start.sample)):
            since = (index for when, index in stack_kills.items() if before.time < when < start.time)
            index = next(since, hit.get(before.pid))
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
    return row(None), {kind.name: row(kind.name) for kind in (*KINDS, *EPISODE_KINDS) if kind in planned}


def table(report: DrillReport) -> str:
    heads = ("faults", "lost", "duplicated", "corrupt", "stale", "redone", "recovery s", "at worst", "takeover s")
    lines = [f"{'':<17}" + "".join(f"{head:>{len(head) + 2}}" for head in heads)]
    for name, row in (*report.kinds.items(), ("all", report.total)):
        cells = ["-" if v is None else f"{v:.1f}" if isinstance(v, float) else v for v in msgspec.structs.astuple(row)]
        lines.append(f"{name:<17}" + "".join(f"{c:>{len(head) + 2}}" for c, head in zip(cells, heads, strict=True)))
    total, covered = report.total, report.coverage
    possible = EPISODE_KINDS if report.episodes else KINDS
    untried = [kind.name for kind in possible if kind.name not in report.kinds or not report.kinds[kind.name].faults]
    return "\n".join(
        [
            *lines,
            "",
            f"stale: delivered past the bound of {report.max_staleness} steps.",
            *(_episode_lines(report.episodes) if report.episodes else _legend(report.heartbeat)),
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


def _legend(heartbeat: float) -> list[str]:
    return [
        "redone: samples started again. recovery: until the reader had all earlier tasks and a new batch (median).",
        "takeover: until a runner's work ran elsewhere or the standby led, at worst.",
        f"A freeze's times include the drill's heartbeat of {heartbeat:g} s.",
    ]


def _episode_lines(figures: EpisodeFigures) -> list[str]:
    share, limit = figures.share_generated_again, MAX_SHARE_AGAIN
    by_fault = ", ".join(f"{name} {tokens:,}" for name, tokens in figures.tokens_again_by_fault.items())
    return [
        "redone: samples whose workflow ran again. recovery: until the replacements were up (median).",
        "takeover: until the work of the killed runners ran again, at worst.",
        "",
        f"Tokens: {figures.tokens_generated:,} generated and {figures.tokens_delivered:,} delivered, "
        f"so {share:.2%} were generated again, {'over' if share > limit else 'within'} the limit of {limit:.0%}.",
        *([f"Tokens generated again, by fault: {by_fault}."] if by_fault else []),
        f"Effects: {figures.effects_applied_twice} applied twice and {figures.effects_not_in_episode} not in their "
        f"episode. {figures.once_effects:,} `once` effects were checked.",
        f"{figures.replies_resumed:,} replies were resumed midway, {figures.episodes_restarted} episodes started over "
        f"after {figures.turns_restarted} turns in all, and {figures.sandboxes_left} sandboxes were left.",
    ]
