"""Runs the drill: for each fault, submits its share of the tasks, injects it midway, and waits for the reader."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import aiohttp
import psutil

from rollstream.drill import event_log, workload
from rollstream.drill.checker import check
from rollstream.drill.faults import HEARTBEAT, ROLES, Fault, plan
from rollstream.drill.load import Load
from rollstream.drill.reader import restore_request
from rollstream.drill.report import DrillReport, make_report
from rollstream.drill.testbed import Testbed, open_testbed
from rollstream.errors import InputError, RollstreamError
from rollstream.store.keys import Key
from rollstream.store.recovery.checkpoints import Checkpoint
from rollstream.util.aio import cancel, race

_LOAD_SECONDS = 2.0
_DROP_SECONDS = 0.5
_LARGEST_BATCH = 25


async def run_drill(
    folder: Path,
    *,
    faults: int,
    tasks: int,
    seed: int = 0,
    overlap: int = 1,
    heartbeat: float = HEARTBEAT,
    only: Sequence[str] = (),
    on_recovery: Callable[[Fault], None] = lambda _: None,
) -> DrillReport:
    """Run a drill in `folder`, and return its report. `on_recovery` is called with each fault once it is over."""
    if tasks < 4 * faults:
        raise InputError(f"{faults} faults need at least {4 * faults} tasks, so that each has work to disturb")
    # A step is as large as a batch, so whatever has been submitted makes whole steps.
    size = max(n for n in range(1, _LARGEST_BATCH + 1) if tasks % n == 0 and (n == 1 or n * 10 * faults <= tasks))
    planned, began = plan(faults, tasks // size, size, seed, only), time.monotonic()
    async with (
        open_testbed(folder, workload.SETTINGS, size, heartbeat) as testbed,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as web,
    ):
        load, error = Load(testbed.run, web, folder, size), None
        try:
            await race(_Drill(testbed, load, on_recovery).run(planned, overlap), testbed.stack.failed())
        except RollstreamError as caught:
            error = str(caught)
        kills = Counter(f.kind.role.name for f in planned if f.victim_died)
        crashes = testbed.exits() - kills
    findings = check(load.submitted, event_log.readings(folder).read_new())
    return make_report(
        folder,
        planned,
        load.submitted,
        findings,
        error=error,
        seed=seed,
        seconds=time.monotonic() - began,
        heartbeat=heartbeat,
        crashes=crashes,
    )


class _Drill:
    """Injects planned faults into a test bed while it is under load."""

    def __init__(self, testbed: Testbed, load: Load, on_recovery: Callable[[Fault], None]) -> None:
        self._testbed, self._load, self._on_recovery = testbed, load, on_recovery
        self._role_locks = {role.name: asyncio.Lock() for role in ROLES}
        self._until = testbed.until

    async def run(self, faults: Sequence[Fault], overlap: int) -> None:
        """Run the faults, up to `overlap` at once but one per role, and then wait for the run to finish."""
        for role in ROLES:
            await self._until(f"the {role.name}s to start", partial(self._testbed.targets, role))
        server = await Checkpoint(self._testbed.stack.store.client, None, "server").load() or {}
        self._load.start_agents(server["url"])
        waiting = iter(faults)

        async def worker() -> None:
            for fault in waiting:
                async with self._role_locks[fault.kind.role.name]:
                    await self._run_fault(fault)
                self._on_recovery(fault)

        workers = [asyncio.create_task(worker()) for _ in range(overlap)]
        try:
            await asyncio.gather(*workers)
            await self._until("the reader to have every task", partial(self._load.is_read, set(self._load.unread)))
        finally:
            await cancel(*workers)
            await self._load.stop()
        await self._testbed.finish()

    async def _run_fault(self, fault: Fault) -> None:
        """Submit half of a fault's tasks, inject the fault, submit the rest, and time the recovery."""
        role, load = fault.kind.role, self._load
        batches = fault.tasks[:: load.batch_size]
        submit = partial(load.submit, fault)
        await self._until(f"the {role.name}s to be replaced", lambda: self._testbed.targets(role))
        before, gap = len(batches) // 2, _LOAD_SECONDS / len(batches)
        await submit(batches[: before - 1], gap)
        targets = await self._until(f"the {role.name}s to be replaced", lambda: self._testbed.targets(role))
        await submit(batches[before - 1 : before], 0.1)

        awaited = load.unread | {str(number) for number in range(batches[before], batches[before] + load.batch_size)}
        victim = targets[fault.choice % len(targets)]
        fault.pid, fault.injected_at = victim.pid, time.time()
        self._inject(fault, victim)
        rest = asyncio.create_task(submit(batches[before:], gap))
        after = asyncio.create_task(self._end_fault(fault, victim))
        try:
            await self._until(f"recovery from {fault.kind.name}", lambda: load.is_read(awaited))
            fault.recovered_at = max(load.read_at[task] for task in awaited)
            await rest
            await after
        finally:
            await cancel(rest, after)
            self._release(fault, victim)

    def _inject(self, fault: Fault, victim: psutil.Process) -> None:
        self._testbed.last_fault = time.monotonic()
        if fault.kind.action == "drop":
            self._testbed.proxy.dropping = True
        elif fault.kind.action == "restore":
            restore_request(self._testbed.folder).touch()
        else:
            with suppress(psutil.NoSuchProcess):
                victim.kill() if fault.kind.action == "kill" else victim.suspend()

    def _release(self, fault: Fault, victim: psutil.Process) -> None:
        """Stop dropping replies, or resume a process that is still stopped."""
        if fault.kind.action == "drop":
            self._testbed.proxy.dropping = False
        elif fault.kind.action in ("freeze", "pause"):
            with suppress(psutil.NoSuchProcess):
                victim.resume()

    async def _end_fault(self, fault: Fault, victim: psutil.Process) -> None:
        """Wait until the victim has been replaced, or the fault has lasted long enough, and then release it."""
        role, action = fault.kind.role, fault.kind.action

        async def another_leads() -> bool:
            # The lock tells sooner than a heartbeat, which leaves time to wake a paused leader before it is killed.
            client = self._testbed.stack.store.client
            holder = await client.call("GET", client.key(Key.LEADER))
            return bool(holder) and not holder.endswith(b":%d" % victim.pid)

        async def is_gone() -> bool:
            with suppress(psutil.NoSuchProcess):
                return not victim.is_running() or victim.status() == psutil.STATUS_ZOMBIE
            return True

        async def has_gone_back() -> bool:
            return not restore_request(self._testbed.folder).exists()

        if role.name == "scheduler":
            await self._until("the standby to lead", another_leads)
            fault.taken_over_at = time.time()
        if action == "kill" or (action == "freeze" and role.replaced):
            await self._until(f"the frozen {role.name}, process {victim.pid}, to be killed", is_gone)
        elif action == "freeze":
            await asyncio.sleep(self._testbed.stack.config.scheduler.heartbeat + 1)
        elif action == "drop":
            await asyncio.sleep(_DROP_SECONDS)
        elif action == "restore":
            await self._until("the reader to go back", has_gone_back)
        self._release(fault, victim)
        fault.victim_died = action in ("kill", "freeze", "pause") and await is_gone()
