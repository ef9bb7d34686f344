"""Runs the episode drill: submits tasks at a steady rate, and kills something after each episode's length of that."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from rollstream.drill import event_log
from rollstream.drill.episodes import sandbox, workload
from rollstream.drill.episodes.checker import check_episodes
from rollstream.drill.faults import EPISODE_HEARTBEAT, EPISODE_KINDS, EPISODE_SECONDS, ROLES, STACK, Fault, Target, plan
from rollstream.drill.report import DrillReport, make_report
from rollstream.drill.testbed import Testbed, open_testbed
from rollstream.drill.workload import SAMPLES
from rollstream.errors import InputError, RollstreamError
from rollstream.stack.supervision import processes
from rollstream.util.aio import cancel, race
from rollstream.wire import Task

_STACK_ROLES = [role for role in ROLES if role.name in ("redis", "ray", "scheduler", "pipeline", "engine", "runner")]


async def run_episode_drill(
    folder: Path,
    *,
    faults: int,
    tasks: int,
    seconds: float = EPISODE_SECONDS,
    seed: int = 0,
    heartbeat: float = EPISODE_HEARTBEAT,
    only: Sequence[str] = (),
    on_recovery: Callable[[Fault], None] = lambda _: None,
) -> DrillReport:
    """Run a drill of episodes that take about `seconds` each, and return its report. The rest is as in `run_drill`."""
    settings = workload.settings(folder, seconds / workload.TURNS)
    # Tasks that waited for a slot would stretch the drill past its last fault, and so dilute its figures.
    most = settings["runners"]["slots"] // SAMPLES * faults
    if not 4 * faults <= tasks <= most:
        raise InputError(f"with --episodes, {faults} faults need {4 * faults} to {most} tasks, so that all run at once")
    planned, began = plan(faults, tasks, 1, seed, only, EPISODE_KINDS), time.monotonic()
    sandbox.prepare(folder)
    with _exported(folder):
        # A step takes an episode's length to fill. With smaller ones, pacing would hold tasks back behind a straggler.
        async with open_testbed(folder, settings, tasks // faults, heartbeat, episodes=True) as testbed:
            testbed.timeout += 4 * seconds
            drill, error = _EpisodeDrill(testbed, seconds, on_recovery), None
            try:
                await race(drill.run(planned), testbed.stack.failed())
            except RollstreamError as caught:
                error = str(caught)
            crashes = testbed.exits() - drill.kills
    findings, figures = check_episodes(drill.submitted, event_log.readings(folder).read_new(), folder, planned)
    return make_report(
        folder,
        planned,
        drill.submitted,
        findings,
        error=error,
        seed=seed,
        seconds=time.monotonic() - began,
        heartbeat=heartbeat,
        crashes=crashes,
        episodes=figures,
    )


@contextmanager
def _exported(folder: Path) -> Iterator[None]:
    """Name the drill's folder to the processes that start within the block."""
    os.environ[sandbox.FOLDER_VARIABLE] = str(folder)
    try:
        yield
    finally:
        del os.environ[sandbox.FOLDER_VARIABLE]


class _EpisodeDrill:
    """Keeps a test bed under a steady load of episodes, and injects planned faults into it."""

    def __init__(self, testbed: Testbed, seconds: float, on_recovery: Callable[[Fault], None]) -> None:
        self._testbed, self._seconds, self._on_recovery = testbed, seconds, on_recovery
        self._starts = event_log.starts(testbed.folder)
        self._started: set[str] = set()
        self.submitted: list[Task] = []
        self.kills = Counter[str]()
        """The number of times that each role's supervised processes were killed."""

    async def run(self, faults: Sequence[Fault]) -> None:
        """Run the faults, each after its share of the tasks, and then wait for the run to finish.

        Each fault thus meets episodes at every stage, and each episode meets one fault on average.
        """
        testbed = self._testbed
        await self._await_processes(STACK)
        await self._submit(faults[0].tasks)
        for fault, later in zip(faults, [*(fault.tasks for fault in faults[1:]), range(0)], strict=True):
            await self._inject(fault)
            recovery = asyncio.create_task(self._await_recovery(fault))
            try:
                if fault.kind.role is STACK:
                    # No episode runs while the stack is down, so that time does not count towards the next fault.
                    await recovery
                await self._submit(later)
                await recovery
            finally:
                await cancel(recovery)
        await testbed.finish()

        async def all_destroyed() -> bool:
            return not sandbox.remaining(testbed.folder)

        await testbed.until("every sandbox to be destroyed", all_destroyed)

    async def _submit(self, numbers: range) -> None:
        """Submit the tasks with these numbers one by one, evenly over the length of an episode."""
        began = time.monotonic()
        for count, number in enumerate(numbers, 1):
            self.submitted.append(workload.make_task(number, self._testbed.folder, self._seconds / workload.TURNS))
            await self._testbed.run.submit(self.submitted[-1:], f"drill-{number}")
            await asyncio.sleep(began + self._seconds * count / len(numbers) - time.monotonic())

    async def _inject(self, fault: Fault) -> None:
        testbed, role = self._testbed, fault.kind.role
        # A fault that came while tasks were held back would meet less than its share of the load.
        await testbed.until("every task to start", self._have_all_started)
        if role is STACK:
            victims = testbed.stack_processes()
            self.kills += testbed.stack_roles()
        else:
            targets = await testbed.until(f"the {role.name}s to be up", partial(testbed.targets, role))
            victims = [targets[fault.choice % len(targets)]]
            fault.pid = victims[0].pid
        fault.injected_at, testbed.last_fault = time.time(), time.monotonic()
        await asyncio.to_thread(processes.kill, victims)

    async def _have_all_started(self) -> bool:
        self._started.update(start.task for start in self._starts.read_new())
        return len(self._started) == len(self.submitted)

    async def _await_recovery(self, fault: Fault) -> None:
        await self._await_processes(fault.kind.role)
        fault.recovered_at = time.time()
        self._on_recovery(fault)

    async def _await_processes(self, role: Target) -> None:
        """Wait until all the processes of a role, or of the whole stack, are up."""
        for each in _STACK_ROLES if role is STACK else [role]:
            await self._testbed.until(f"the {each.name}s to start", partial(self._testbed.targets, each))
