"""The account of a run: its ledger, its processes, and what it is waiting for. It is plain data, ready for JSON."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec

from rollstream.cluster.ids import ActorId
from rollstream.config.root import POLICY
from rollstream.monitoring.diagnosis import diagnose
from rollstream.store import Store
from rollstream.store.registry import Process
from rollstream.store.tasks.blockers import read_blockers
from rollstream.store.tasks.ledger import Ledger
from rollstream.util.logs import redact
from rollstream.wire.leases import LiveTask

RunStatus = dict[str, Any]

_NAMED = 5


async def status(store: Store, *, stopped: bool = False, batch: str | None = None) -> RunStatus:
    """With `batch`, the sentence is about that batch. A few small reads, however much is in flight."""
    ledger = await store.ledger()
    blockers = await read_blockers(store.client, _NAMED, batch)
    processes = [] if stopped else await store.registry.processes()
    weights = await store.weights.view()
    error = await store.control.fatal_error.get()
    running = {
        (attempt["batch"], attempt["task"]): attempt
        for process in processes
        if process.role == "runner"
        for attempt in process.detail.get("oldest", ())
    }

    def named(tasks: Sequence[LiveTask]) -> list[dict[str, Any]]:
        return [_task(task, running.get((task.batch, task.id)), ledger.now, stopped) for task in tasks]

    account: RunStatus = {
        "name": store.name,
        "state": "",
        "waiting_for": "",
        "error": error and redact(error),
        "stopped": stopped,
        **msgspec.structs.asdict(ledger),
        "mean_length": {name: ledger.tokens[name] / count for name, count in ledger.samples.items() if count},
        "runners": _fleet(processes, "runner", "running"),
        "engines": _fleet(processes, "engine", "requests"),
        "operators": _operators(processes),
        "oldest": named(blockers.oldest),
        "next_step": {
            "number": ledger.sealed + 1,
            "missing": blockers.step_missing,
            "tasks": named(blockers.step_tasks),
        },
        "trainer": _trainer(ledger, blockers.trainer, blockers.unread_since),
        "max_bytes": int(blockers.max_bytes),
        "weights": {
            "loading": [publication.version for publication in weights.loading],
            "asleep": weights.serving.asleep,
            "lost": weights.serving.lost or None,
        },
        "notes": {
            "placement": await store.notes.placement.get(),
            "feeder": await store.notes.feeder.get(),
            "runners": await store.control.runner_count.get(),
        },
        "processes": _described(processes),
    }
    if batch is not None:
        account["batch"] = {"id": batch, "missing": blockers.batch_pending, "tasks": named(blockers.batch_tasks)}
    account["state"], account["waiting_for"] = diagnose(account)
    return account


def _task(task: LiveTask, attempt: dict[str, Any] | None, now: float, stopped: bool) -> dict[str, Any]:
    """`attempt` is its runner's word on it, which counts only this attempt's time."""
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


def _described(processes: Sequence[Process]) -> list[dict[str, Any]]:
    """A runner holds no weights, so its version is the oldest on the policy's engines that it calls."""
    versions = {process.name: process.detail.get("version") for process in processes if process.role == "engine"}
    for runner in (process for process in processes if process.role == "runner"):
        called = (
            versions.get(str(ActorId.parse(name).replica)) for name in runner.detail.get("engines", {}).get(POLICY, ())
        )
        runner.detail["version"] = min((version for version in called if version is not None), default=None)
    return [msgspec.structs.asdict(process) for process in processes]


def _fleet(processes: Sequence[Process], role: str, load: str) -> dict[str, int]:
    members = [process for process in processes if process.role == role]
    return {
        "count": len(members),
        "healthy": sum(member.state == "up" for member in members),
        "in_flight": sum(member.detail.get(load, 0) for member in members),
        "restarts": sum(member.detail.get("restarts", 0) for member in members),
    }


def _operators(processes: Sequence[Process]) -> dict[str, dict[str, float]]:
    """Summed over the pipeline workers that are alive, each since it started."""
    sums: dict[str, Counter[str]] = {}
    for process in processes:
        for name, account in process.detail.get("operators", {}).items():
            sums.setdefault(name, Counter()).update(account)
    return {name: dict(account) for name, account in sums.items()}


def _trainer(ledger: Ledger, reader: str | None, unread_since: float | None) -> dict[str, Any] | None:
    if reader is None:
        return None
    return {
        "reader": reader,
        "unacknowledged": ledger.sealed - ledger.acked,
        "oldest_seconds": None if unread_since is None else ledger.now - unread_since,
    }
