"""A run's status: its ledger, its processes, and what it is waiting for. It is plain data, ready for JSON."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec

from rollstream.cluster.ids import ActorId
from rollstream.config.root import POLICY
from rollstream.monitoring.data_quality import data_warnings
from rollstream.monitoring.diagnosis import diagnose
from rollstream.store import Store
from rollstream.store.registry import Process
from rollstream.store.tasks.blockers import read_blockers
from rollstream.store.tasks.ledger import Ledger
from rollstream.util.logs import redact
from rollstream.wire.leases import LiveTask

RunStatus = dict[str, Any]

_MAX_TASKS_LISTED = 5


async def status(store: Store, *, stopped: bool = False, batch: str | None = None) -> RunStatus:
    """Return a run's status, with a few small reads however much is in flight.

    With `batch`, `waiting_for` is about that batch. `stopped` says that the run has no live processes, whatever Redis
    still lists.
    """
    ledger = await store.ledger()
    blockers = await read_blockers(store.client, _MAX_TASKS_LISTED, batch)
    processes = [] if stopped else await store.registry.processes()
    weights = await store.weights.view()
    error = await store.control.fatal_error.get()
    running = {
        (attempt["batch"], attempt["task"]): attempt
        for process in processes
        if process.role == "runner"
        for attempt in process.detail.get("oldest", ())
    }

    def describe(tasks: Sequence[LiveTask]) -> list[dict[str, Any]]:
        return [_task_status(task, running.get((task.batch, task.id)), ledger.now, stopped) for task in tasks]

    result: RunStatus = {
        "name": store.name,
        "state": "",
        "waiting_for": "",
        "error": error and redact(error),
        "stopped": stopped,
        "warnings": [warning._asdict() for warning in await data_warnings(store)],
        **msgspec.to_builtins(ledger),
        "mean_length": {name: ledger.tokens[name] / count for name, count in ledger.samples.items() if count},
        "runners": _role_summary(processes, "runner", "running"),
        "engines": _role_summary(processes, "engine", "requests"),
        "operators": _operator_totals(processes),
        "oldest": describe(blockers.oldest),
        "next_step": {
            "number": ledger.sealed + 1,
            "missing": blockers.step_missing,
            "tasks": describe(blockers.step_tasks),
        },
        "trainer": _trainer_status(ledger, blockers.trainer, blockers.unread_since),
        "max_bytes": int(blockers.max_bytes),
        "weights": {
            "loading": [publication.version for publication in weights.loading],
            "asleep": weights.serving.asleep,
            "lost": weights.serving.lost or None,
        },
        "notes": {
            "placement": await store.notes.placement.get(),
            "feeder": await store.notes.feeder.get(),
            "feeding": bool(await store.notes.feeding.get()),
            "runners": await store.control.runner_count.get(),
        },
        "processes": _process_statuses(processes),
    }
    if batch is not None:
        result["batch"] = {"id": batch, "missing": blockers.batch_pending, "tasks": describe(blockers.batch_tasks)}
    result["state"], result["waiting_for"] = diagnose(result)
    return result


def _task_status(task: LiveTask, attempt: dict[str, Any] | None, now: float, stopped: bool) -> dict[str, Any]:
    """Describe a pending task. `attempt` is its runner's report on it, which times only the current attempt."""
    unfinished = [part for part in task.slices if part.todo]
    leased = [] if stopped else [part for part in unfinished if part.token]
    failure = next((redact(part.failure.message) for part in unfinished if part.failure), None)
    if task.scoring:
        state = "scoring"
    elif leased:
        state = "running"
    else:
        state = "retrying" if failure or any(part.crashes for part in unfinished) else "queued"
    waited = now - task.admitted if task.admitted and not stopped else None
    return {
        "batch": task.batch,
        "task": task.id,
        "state": state,
        "seconds": attempt["seconds"] if attempt and leased else waited,
        "attempt": max((part.attempt for part in unfinished), default=0),
        "runner": str(ActorId.parse(leased[0].runner).replica) if leased else None,
        "last_failure": failure,
        "waiting_for": attempt.get("published", {}).get("waiting_for") if attempt and leased else None,
    }


def _process_statuses(processes: Sequence[Process]) -> list[dict[str, Any]]:
    """Describe the processes. A runner has no weights, so its version is the oldest among its policy engines."""
    versions = {process.name: process.detail.get("version") for process in processes if process.role == "engine"}
    for runner in (process for process in processes if process.role == "runner"):
        called = (
            versions.get(str(ActorId.parse(name).replica)) for name in runner.detail.get("engines", {}).get(POLICY, ())
        )
        runner.detail["version"] = min((version for version in called if version is not None), default=None)
    return [msgspec.structs.asdict(process) for process in processes]


def _role_summary(processes: Sequence[Process], role: str, load: str) -> dict[str, int]:
    """Count the runners or the engines. `load` is the key of their `detail` that counts work in flight."""
    actors = [process for process in processes if process.role == role]
    return {
        "count": len(actors),
        "healthy": sum(actor.state == "up" for actor in actors),
        "in_flight": sum(actor.detail.get(load, 0) for actor in actors),
        "restarts": sum(actor.detail.get("restarts", 0) for actor in actors),
    }


def _operator_totals(processes: Sequence[Process]) -> dict[str, dict[str, float]]:
    """Sum each operator's counters over the live pipeline workers, each of which counts from its own start."""
    sums: dict[str, Counter[str]] = {}
    for process in processes:
        for name, counts in process.detail.get("operators", {}).items():
            sums.setdefault(name, Counter()).update(counts)
    return {name: dict(counts) for name, counts in sums.items()}


def _trainer_status(ledger: Ledger, reader: str | None, unread_since: float | None) -> dict[str, Any] | None:
    if reader is None:
        return None
    return {
        "reader": reader,
        "unacknowledged": ledger.sealed - ledger.acked,
        "oldest_seconds": None if unread_since is None else ledger.now - unread_since,
    }
