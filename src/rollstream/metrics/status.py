"""The account of a run: its ledger, its processes, and in a sentence what it is waiting for."""

from typing import Any

import msgspec

from rollstream.store import Store
from rollstream.store.ledger import Ledger
from rollstream.store.registry import Process


async def status(store: Store, *, stopped: bool = False) -> dict[str, Any]:
    ledger = await store.ledger()
    processes = [] if stopped else await store.registry.processes()
    error = await store.registry.note("fatal", str)
    waiting = error or ("the run is stopped" if stopped else await diagnose(store, ledger, processes))
    account = {"name": store.name, "waiting_for": waiting, "error": error, "processes": msgspec.to_builtins(processes)}
    return account | msgspec.structs.asdict(ledger)


async def diagnose(store: Store, ledger: Ledger, processes: list[Process]) -> str:
    if not ledger.pending:
        return "all tasks are done" if ledger.ended else "no tasks are queued"
    if not ledger.leading:
        return "no scheduler is alive"
    if ledger.scoring and not any(process.role == "pipeline" for process in processes):
        return "no pipeline is alive"
    for role in ("engine", "runner"):
        if not any(process.role == role and process.state == "up" for process in processes):
            return f"the {role}s are starting"
    if oldest := await store.leases.oldest_live(1):
        task = oldest[0]
        doing = "being scored" if task.scoring else "running"
        return f"task {task.id!r} of batch {task.batch!r} is {doing}, {ledger.now - task.admitted:.0f} s so far"
    return {
        "staleness": f"paused for staleness: step {ledger.limit} is the last before publish_weights is called",
        "backpressure": f"paused: the trainer has yet to acknowledge {ledger.bytes:,} bytes",
        "archive": f"paused: {ledger.bytes:,} bytes have yet to reach the archive",
    }.get(ledger.held or "", "tasks are about to be admitted")
