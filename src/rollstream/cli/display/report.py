"""Formats a run's status as the text that `rollstream status` prints."""

from collections.abc import Iterator, Sequence
from typing import Any

from rollstream.monitoring.diagnosis import describe_task
from rollstream.monitoring.status import RunStatus
from rollstream.util.formatting import counted, duration, one_line, size
from rollstream.util.logs import printable

_ATTEMPTS_SHOWN = 3


def report(run: RunStatus) -> str:
    sections = [
        [f"{run['name']}: {run['waiting_for']}"],
        [f"warning: {warning['message']}" for warning in run["warnings"]],
        _columns(list(_totals(run))),
        _columns(list(_outcomes(run)), numbers=True),
        _columns(list(_operators(run)), numbers=True),
        _columns(list(_awaited(run))),
        list(_processes(run)),
    ]
    return printable("\n\n".join("\n".join(lines) for lines in sections if lines))


def _totals(run: RunStatus) -> Iterator[Sequence[str]]:
    pending = ", ".join(f"{run[name]:,} {name}" for name in ("queued", "running", "scoring"))
    tasks = f"{run['submitted']:,} submitted, {run['pending']:,} pending"
    yield "Tasks", tasks + (f" ({pending})" if run["pending"] and not run["stopped"] else "")
    if run["mean_reward"] is not None:
        yield "Reward", f"{run['mean_reward']:.3f} on average"
    if trainer := run["trainer"]:
        steps = f"{run['sealed']:,} ready, {run['acked']:,} acknowledged"
        if trainer["oldest_seconds"] is not None:
            steps += f"; step {run['acked'] + 1:,} has been ready for {duration(trainer['oldest_seconds'])}"
        yield "Steps", steps
        yield "Weights", f"version {run['version']:,}, of step {run['weights_step']:,}"
    if any((recovery := run["recovery"]).values()):
        tokens = f"{counted(recovery['tokens_resumed'], 'token')} resumed, {recovery['tokens_redone']:,} redone"
        episodes = f"{counted(recovery['episodes_diverged'], 'episode')} diverged"
        yield "Recovery", f"{tokens}; {episodes}, {recovery['episodes_restarted']:,} started over"
    if run["stopped"]:
        return
    for name in ("placement", "feeder"):
        if run["notes"][name]:
            yield name.capitalize(), run["notes"][name]
    journals = f", {size(run['journal_bytes'])} of journals" if run["journal_bytes"] else ""
    usage = f"{size(run['bytes'])} of groups{journals} and {size(run['other_bytes'])} of other data"
    yield "Redis", f"{usage}, of at most {size(run['max_bytes'])}"
    for label, load in (("Runners", "sample"), ("Engines", "request")):
        actors = run[label.lower()]
        health = f"{actors['healthy']} of {actors['count']} healthy"
        restarts = counted(actors["restarts"], "restart")
        yield label, f"{health}, {counted(actors['in_flight'], load)} in flight, {restarts}"


def _outcomes(run: RunStatus) -> Iterator[Sequence[str]]:
    """Yield the table of outcomes, whose mean lengths show whether dropped samples are longer than delivered ones."""
    if any(run["outcomes"].values()):
        yield "Outcome", "Tasks", "Samples", "Mean length"
    for name, count in run["outcomes"].items():
        if count:
            length = run["mean_length"].get(name)
            yield (
                name,
                f"{count:,}",
                *(("-", "-") if length is None else (f"{run['samples'][name]:,}", f"{length:,.1f}")),
            )


def _operators(run: RunStatus) -> Iterator[Sequence[str]]:
    if run["operators"]:
        yield "Operator", "Groups", "Filtered", "Errors", "Seconds"
    for name, sums in run["operators"].items():
        yield name, *(f"{sums[key]:,}" for key in ("groups", "filtered", "errors")), f"{sums['seconds']:,.1f}"


def _awaited(run: RunStatus) -> Iterator[Sequence[str]]:
    """Yield the table of tasks that the chosen batch or the next step is waiting for, or else of the oldest tasks."""
    if "batch" in run:
        title, tasks = "The batch waits for", run["batch"]["tasks"]
    elif run["trainer"] and run["next_step"]["tasks"]:
        title, tasks = f"Step {run['next_step']['number']:,} waits for", run["next_step"]["tasks"]
    else:
        title, tasks = "Oldest tasks", run["oldest"]
    if tasks:
        yield title, "Batch", "State"
    for task in tasks:
        yield one_line(task["task"], 40), one_line(task["batch"], 30), describe_task(task)


def _processes(run: RunStatus) -> Iterator[str]:
    if not run["processes"]:
        return
    rows = [
        (p["name"].partition("@")[0], p["state"], p["host"], str(p["pid"] or ""), _detail(p)) for p in run["processes"]
    ]
    header, *lines = _columns([("Process", "State", "Host", "PID", ""), *rows])
    yield header
    for line, process in zip(lines, run["processes"], strict=True):
        yield line
        for attempt in process["detail"].get("oldest", [])[:_ATTEMPTS_SHOWN]:
            yield f"  {_attempt(attempt)}"


def _detail(process: dict[str, Any]) -> str:
    """Format the scalars that a process reports, whatever they are, so that a new one needs no change here."""
    plain = {key: value for key, value in process["detail"].items() if isinstance(value, int | float | str)}
    return " ".join(f"{key}={value}" for key, value in plain.items() if value or key in ("running", "version"))


def _attempt(attempt: dict[str, Any]) -> str:
    facts = [f"task {attempt['task']!r}", duration(attempt["seconds"]), f"attempt {attempt['attempt']}"]
    facts.append(f"{counted(attempt['samples_left'], 'sample')} left")
    return ", ".join(facts + [one_line(f"{key}={value}", 60) for key, value in attempt["published"].items()])


def _columns(rows: Sequence[Sequence[str]], *, numbers: bool = False) -> list[str]:
    """Align rows of cells as a table. With `numbers`, every column but the first is aligned to the right."""
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if numbers and index else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
